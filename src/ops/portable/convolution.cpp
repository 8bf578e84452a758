#include "ops/portable/convolution.h"

#include <ATen/ATen.h>

#include "kernels/cpu/product.h"
#include "ops/portable/patches.h"
#include "ops/portable/product.h"

namespace detddp::detail {
namespace {

// Patches are built this many numbers at a time, or in this many rows if that is more.
constexpr std::int64_t kPatchNumbers = 1 << 16;
constexpr std::int64_t kLeastPatchRows = 192;

// Float32 and dense, with dimension 1 moved to the end.
at::Tensor channels_last(const at::Tensor& tensor) {
  return tensor.movedim(1, -1).to(at::kFloat).resolve_neg().contiguous();
}

// The inverse, in the dtype and memory format that LibTorch would return.
at::Tensor channels_first(const at::Tensor& tensor, const Convolution& convolution) {
  const at::MemoryFormat of_input = convolution.input.suggest_memory_format();
  const at::MemoryFormat format = of_input != at::MemoryFormat::Contiguous
                                      ? of_input
                                      : convolution.weight.suggest_memory_format();
  return tensor.movedim(-1, 1).to(convolution.input.scalar_type()).contiguous(format);
}

at::Tensor allocate_channels_last(at::IntArrayRef sizes) {
  std::vector<std::int64_t> moved = sizes.vec();
  std::rotate(moved.begin() + 1, moved.begin() + 2, moved.end());
  return at::detail::empty_cpu(moved, at::kFloat);
}

// One value stands for all axes.
std::int64_t along(const std::vector<std::int64_t>& values, std::int64_t axis, std::int64_t axes,
                   const char* name, std::int64_t least) {
  TORCH_CHECK(values.size() == 1 || std::ssize(values) == axes, "convolution expects 1 or ", axes,
              " values for ", name, ", but got ", values.size());
  const std::int64_t value = values[values.size() == 1 ? 0 : axis];
  TORCH_CHECK(value >= least, "convolution expects ", name, " to be at least ", least, ", but got ",
              value);
  return value;
}

void check_channels(const Convolution& c) {
  TORCH_CHECK(c.input.dim() == c.weight.dim(), "convolution expects a ", c.weight.dim(),
              "-dimensional input for a weight of shape ", c.weight.sizes(), ", but got ",
              c.input.sizes());
  TORCH_CHECK(c.groups > 0 && c.weight.size(0) % c.groups == 0,
              "convolution cannot cut a weight of shape ", c.weight.sizes(), " into ", c.groups,
              " groups");
  const std::int64_t channels = c.transposed ? c.weight.size(0) : c.weight.size(1) * c.groups;
  TORCH_CHECK(c.input.size(1) == channels, "convolution expects ", channels,
              " input channels for a weight of shape ", c.weight.sizes(), " in ", c.groups,
              " groups, but the input has the shape ", c.input.sizes());
}

// A transposed convolution is the input gradient of a plain one, from an image of its output's
// shape. So both are described by the image that is cut into patches, and the map of the results.
class Geometry {
 public:
  explicit Geometry(const Convolution& c)
      : image_sizes_{c.input.size(0), c.weight.size(1) * c.groups},
        map_sizes_{c.input.size(0), c.weight.size(0)} {
    check_channels(c);
    patches_ = {.samples = image_sizes_[0], .channels = image_sizes_[1], .groups = c.groups};
    const std::int64_t axes = c.weight.dim() - 2;
    for (std::int64_t index = 0; index < axes; ++index) {
      const Axis& axis = patches_.axes.at(3 - axes + index) = axis_of(c, index, axes);
      image_sizes_.push_back(axis.input);
      map_sizes_.push_back(axis.output);
    }
  }

  at::IntArrayRef image_sizes() const { return image_sizes_; }
  at::IntArrayRef map_sizes() const { return map_sizes_; }

  // All tensors here have their channels last.

  at::Tensor map_of(const at::Tensor& image, const at::Tensor& weight) const {
    const at::Tensor map = allocate_channels_last(map_sizes_);
    for_each_piece([&](std::int64_t group, Range rows, float* scratch) {
      patches_.gather(image.const_data_ptr<float>(), group, rows, scratch);
      multiply(patch_rows<const float>(scratch, rows),
               filters<const float>(weight, group).transposed(), map_rows<float>(map, group, rows),
               ChainStart::Zero);
    });
    return map;
  }

  at::Tensor image_of(const at::Tensor& map, const at::Tensor& weight) const {
    const at::Tensor image = allocate_channels_last(image_sizes_).zero_();
    for_each_piece([&](std::int64_t group, Range rows, float* scratch) {
      multiply(map_rows<const float>(map, group, rows), filters<const float>(weight, group),
               patch_rows<float>(scratch, rows), ChainStart::Zero);
      patches_.scatter_add(scratch, group, rows, image.data_ptr<float>());
    });
    return image;
  }

  at::Tensor weight_of(const at::Tensor& image, const at::Tensor& map,
                       at::IntArrayRef sizes) const {
    const at::Tensor weight = allocate_channels_last(sizes);
    for_each_piece([&](std::int64_t group, Range rows, float* scratch) {
      patches_.gather(image.const_data_ptr<float>(), group, rows, scratch);
      multiply(map_rows<const float>(map, group, rows).transposed(),
               patch_rows<const float>(scratch, rows), filters<float>(weight, group),
               rows.begin == 0 ? ChainStart::Zero : ChainStart::Output);
    });
    return weight;
  }

 private:
  static Axis axis_of(const Convolution& c, std::int64_t index, std::int64_t axes) {
    Axis axis{.kernel = c.weight.size(2 + index),
              .stride = along(c.stride, index, axes, "stride", 1),
              .padding = along(c.padding, index, axes, "padding", 0),
              .dilation = along(c.dilation, index, axes, "dilation", 1)};
    const std::int64_t size = c.input.size(2 + index);
    const std::int64_t reach = (axis.dilation * (axis.kernel - 1)) + 1 - (2 * axis.padding);
    if (c.transposed) {
      const std::int64_t extra = along(c.output_padding, index, axes, "output padding", 0);
      TORCH_CHECK(extra < std::max(axis.stride, axis.dilation),
                  "convolution expects output padding below the stride or the dilation");
      axis.output = size;
      axis.input = ((size - 1) * axis.stride) + reach + extra;
    } else {
      axis.input = size;
      axis.output = size >= reach ? ((size - reach) / axis.stride) + 1 : 0;
    }
    TORCH_CHECK(axis.input > 0 && axis.output > 0, "convolution: an input of shape ",
                c.input.sizes(), " is too small for a weight of shape ", c.weight.sizes());
    return axis;
  }

  template <typename Work>
  void for_each_piece(const Work& work) const {
    const std::int64_t rows = patches_.rows();
    const std::int64_t height =
        std::min(rows, std::max(kLeastPatchRows, kPatchNumbers / patches_.columns()));
    const at::Tensor scratch = at::detail::empty_cpu({height, patches_.columns()}, at::kFloat);
    for (std::int64_t row = 0; row < rows; row += height) {
      for (std::int64_t group = 0; group < patches_.groups; ++group) {
        work(group, Range{row, std::min(row + height, rows)}, scratch.data_ptr<float>());
      }
    }
  }

  std::int64_t filters_in_group() const { return map_sizes_[1] / patches_.groups; }

  template <typename T>
  Matrix<T> patch_rows(T* scratch, Range rows) const {
    return {scratch, rows.size(), patches_.columns(), patches_.columns(), 1};
  }

  template <typename T>
  Matrix<T> map_rows(const at::Tensor& map, std::int64_t group, Range rows) const {
    const Matrix<T> all{map.data_ptr<float>(), patches_.rows(), map_sizes_[1], map_sizes_[1], 1};
    return all.block(rows.begin, group * filters_in_group(), rows.size(), filters_in_group());
  }

  template <typename T>
  Matrix<T> filters(const at::Tensor& weight, std::int64_t group) const {
    const std::int64_t first = group * filters_in_group();
    return patch_rows<T>(weight.data_ptr<float>() + (first * patches_.columns()),
                         {0, filters_in_group()});
  }

  at::DimVector image_sizes_;
  at::DimVector map_sizes_;
  Patches patches_;
};

// A product with ones, so that this sum too has a stated order.
at::Tensor sum_over_positions(const at::Tensor& values) {
  const std::int64_t channels = values.size(-1);
  const std::int64_t rows = values.numel() / channels;
  const at::Tensor sums = at::detail::empty_cpu({channels}, at::kFloat);
  const float one = 1;
  multiply({&one, 1, rows, 0, 0}, {values.const_data_ptr<float>(), rows, channels, channels, 1},
           {sums.data_ptr<float>(), 1, channels, channels, 1}, ChainStart::Zero);
  return sums;
}

}  // namespace

bool Convolution::suits_kernel() const {
  return computes_in_float(input) && computes_in_float(weight) && input.dtype() == weight.dtype() &&
         weight.dim() >= 3 && weight.dim() <= 5 && input.numel() > 0 && weight.numel() > 0;
}

at::Tensor Convolution::forward(const at::Tensor& bias) const {
  const Geometry geometry(*this);
  const at::Tensor out = transposed ? geometry.image_of(channels_last(input), channels_last(weight))
                                    : geometry.map_of(channels_last(input), channels_last(weight));
  if (bias.defined()) {
    TORCH_CHECK(bias.dim() == 1 && bias.size(0) == out.size(-1) && bias.dtype() == input.dtype(),
                "convolution expects a ", input.scalar_type(), " bias of ", out.size(-1),
                " elements, but got ", bias.scalar_type(), " ", bias.sizes());
    out.add_(bias);
  }
  return channels_first(out, *this);
}

std::array<at::Tensor, 3> Convolution::backward(const at::Tensor& gradient,
                                                std::array<bool, 3> wanted) const {
  const Geometry geometry(*this);
  const at::IntArrayRef sizes = transposed ? geometry.image_sizes() : geometry.map_sizes();
  TORCH_CHECK(gradient.sizes() == sizes, "convolution_backward expects a gradient of shape ", sizes,
              ", but got ", gradient.sizes());
  const at::Tensor of_output = channels_last(gradient);
  std::array<at::Tensor, 3> gradients;
  if (wanted[0]) {
    gradients[0] = channels_first(transposed ? geometry.map_of(of_output, channels_last(weight))
                                             : geometry.image_of(of_output, channels_last(weight)),
                                  *this);
  }
  if (wanted[1]) {
    const at::Tensor given = channels_last(input);
    gradients[1] = channels_first(transposed ? geometry.weight_of(of_output, given, weight.sizes())
                                             : geometry.weight_of(given, of_output, weight.sizes()),
                                  *this);
  }
  if (wanted[2]) {
    gradients[2] = sum_over_positions(of_output).to(input.scalar_type());
  }
  return gradients;
}

}  // namespace detddp::detail
