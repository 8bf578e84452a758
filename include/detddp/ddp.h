#pragma once

#include <detddp/batch.h>
#include <detddp/data_loader.h>
#include <detddp/ddp_base.h>
#include <detddp/detail/module_traits.h>
#include <detddp/detail/nested.h>

#include <memory>
#include <tuple>
#include <type_traits>
#include <utility>

namespace detddp {

/// Trains one module as the job's replicas, with the same bits on every layout.
///
/// `Model` is a module holder, a plain module class held by `shared_ptr`, `torch::nn::AnyModule` or
/// `torch::jit::Module`. The wrapped module holds the weights and gets the
/// gradients. Before each call the replicas' copies follow its weights, buffers, frozen flags,
/// modes and the options of LibTorch's layers.
///
/// Call it on the job's thread. Callbacks run concurrently, under the caller's grad and autocast
/// modes. If one throws, the call throws `ReplicaError` and leaves the model, its gradients and
/// its random streams as they were.
template <typename Model>
class DetDDP : public DetDDPBase {
  using Traits = detail::ModelTraits<Model>;
  using Source = typename Traits::Source;

 public:
  using Handle = typename Traits::Handle;
  using Module = typename Traits::Module;

  /// Wraps the module that `make()` returns, and calls it again for each thread's copy.
  template <detail::ModuleFactory Make>
  DetDDP(const Job& job, Make make, const DetDDPOptions& options = {})
      : DetDDPBase(job, nullptr, erase(std::move(make)), options) {}

  /// Wraps `module`, and copies it with `clone()`. Without one, its replicas run in turn.
  DetDDP(const Job& job, const Source& module, const DetDDPOptions& options = {})
      : DetDDPBase(job, Traits::module_of(module), nullptr, options) {}

  /// Wraps `module`, and builds its copies with `make()`.
  template <detail::ModuleFactory Make>
  DetDDP(const Job& job, const Source& module, Make make, const DetDDPOptions& options = {})
      : DetDDPBase(job, Traits::module_of(module), erase(std::move(make)), options) {}

  /// The wrapped module.
  Handle module() const { return Handle(std::dynamic_pointer_cast<Module>(hand_out())); }

  /// Calls `change(module)` on the wrapped module and on each of its copies, for a member that
  /// copies do not follow by themselves, such as a scheduled temperature. Each call gets the same
  /// random numbers, and only the first one's writes to parameters and buffers count.
  template <typename Change>
  void for_each_copy(const Change& change) {
    change_all([&](torch::nn::Module& module) { change(dynamic_cast<Module&>(module)); });
  }

  /// Calls `loss_of(replica, shard)` for each non-empty shard, runs backward, and adds the global
  /// batch's gradient to `.grad`. Returns the global batch's loss as a float64 scalar on the
  /// CPU. The host waits for a GPU only when that is first used, as by `item`.
  ///
  /// `loss_of` returns the mean over its shard's samples, or a `Loss` with a count of its own.
  /// With grad mode off, only the loss is computed. It may also return a tuple of that and tensors
  /// with a row for each sample, which `metrics().outputs` then has in batch order.
  ///
  /// A stock `Example` is taken as the global batch, and must be the same in every process.
  template <typename AnyBatch, typename LossOf>
  at::Tensor forward_backward(AnyBatch&& batch, const LossOf& loss_of) {
    if constexpr (detail::kIsExample<AnyBatch>) {
      return forward_backward(shards_of(batch), loss_of);
    } else {
      using Result = std::decay_t<decltype(detail::first_of(
          loss_of(std::declval<Replica<Module>&>(), batch.shard(0))))>;
      constexpr bool kBySamples = std::is_same_v<Result, at::Tensor>;
      static_assert(
          kBySamples || std::is_same_v<Result, Loss>,
          "DetDDP::forward_backward: the callback must return a Tensor or a detddp::Loss, "
          "or a tuple that starts with one");
      return run_training(batch.shape, kBySamples, [&](const ReplicaBase& base) {
        Replica<Module> replica(base, *this);
        auto returned = with_shard(batch, replica, loss_of);
        Result loss = std::exchange(detail::first_of(returned), {});
        if constexpr (!std::is_same_v<decltype(returned), Result>) {
          std::apply([&](auto& /*loss*/,
                         auto&... outputs) { replica.output(detail::tensors_in(outputs...)); },
                     returned);
        }
        if constexpr (kBySamples) {
          return Loss::mean(std::move(loss), batch.shape.rows(base.rank()).size());
        } else {
          return loss;
        }
      });
    }
  }

  /// Calls `measure(replica, shard)` for each non-empty shard of a batch or of a whole epoch, in
  /// eval mode and without gradients, and returns the totals of what it recorded. Each sample
  /// counts once. Nothing that training depends on changes.
  ///
  /// `measure` may return a tensor with a row for each sample, or a tuple or vector of them, which
  /// `Metrics::outputs` then has in the order of the batches.
  template <typename Batches, typename Measure>
  Metrics evaluate(Batches&& batches, const Measure& measure) {
    if constexpr (detail::kIsExample<Batches>) {
      return evaluate(shards_of(batches), measure);
    } else if constexpr (requires { batches.shape; }) {
      return run_evaluation(batches.shape, [&](const ReplicaBase& base) {
        Replica<Module> replica(base, *this);
        if constexpr (std::is_void_v<decltype(measure(replica, batches.shard(0)))>) {
          with_shard(batches, replica, measure);
        } else {
          replica.output(detail::tensors_in(with_shard(batches, replica, measure)));
        }
      });
    } else {
      if constexpr (requires { batches.keep_position(); }) {
        batches.keep_position();
      }
      detail::MetricsSum totals;
      for (auto& batch : batches) {
        totals.add(evaluate(batch, measure));
      }
      return totals.take();
    }
  }

  /// The drop-in form: cuts each tensor argument into shards along its batch dimension, runs the
  /// module's `forward` on each, and joins the results. A plain `backward()` on a loss computed
  /// from them runs the replicas' backward passes and sums them in the fixed order.
  template <typename... Args>
  auto forward(Args... args) {
    using Result = std::decay_t<decltype(std::declval<Module&>().forward(args...))>;
    constexpr bool kIsList = std::is_same_v<Result, detail::Tensors>;
    static_assert(kIsList || detail::kOnlyTensors<Result>,
                  "DetDDP::forward: the module must return a tensor, or a tuple or vector of "
                  "tensors; use forward_backward for other results");
    const std::tuple<Args...> whole(std::move(args)...);
    detail::Tensors outputs = run_forward(
        detail::flatten(whole), [&](const ReplicaBase& base, const detail::Tensors& shard) {
          const Replica<Module> replica(base, *this);
          auto arguments = detail::with_tensors(whole, shard);
          return detail::flatten(
              std::apply([&](auto&... items) { return replica->forward(items...); }, arguments));
        });
    if constexpr (kIsList) {
      return outputs;
    } else {
      return detail::with_tensors(Result{}, outputs);
    }
  }

 private:
  template <typename AnyBatch, typename Use>
  static auto with_shard(AnyBatch& batch, Replica<Module>& replica, const Use& use) {
    auto& shard = batch.shard(replica.rank());
    replica.trace_input([&](detail::Tensors& tensors) { detail::collect_tensors(shard, tensors); });
    if constexpr (detail::kPlaceable<std::decay_t<decltype(shard)>>) {
      // A trial must not reshape or replace the tensors that the step will get.
      if (!replica.device().is_cpu() || replica.is_trial()) {
        auto placed = shard;
        detail::map_tensors(placed,
                            [&](const at::Tensor& tensor) { return replica.place(tensor); });
        return use(replica, static_cast<decltype(shard)>(placed));
      }
    }
    return use(replica, shard);
  }

  template <typename Make>
  static Factory erase(Make make) {
    return [make = std::move(make)]() mutable {
      using Made = std::invoke_result_t<Make&>;
      if constexpr (std::is_base_of_v<torch::nn::Module, Made>) {
        // Built in place, since a module may keep pointers to itself.
        return Traits::module_of(Source(std::shared_ptr<Made>(new Made(make()))));
      } else {
        return Traits::module_of(Source(make()));
      }
    };
  }
};

template <typename Source, typename... Rest>
  requires(!detail::ModuleFactory<Source>)
DetDDP(const Job&, Source, Rest...) -> DetDDP<typename detail::ModelOf<Source>::type>;

template <detail::ModuleFactory Make, typename... Rest>
DetDDP(const Job&, Make, Rest...)
    -> DetDDP<typename detail::ModelOf<std::invoke_result_t<Make>>::type>;

}  // namespace detddp
