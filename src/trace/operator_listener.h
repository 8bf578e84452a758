#pragma once

#include <ATen/record_function.h>
#include <c10/util/FunctionRef.h>

#include <optional>

namespace detddp::detail {

/// Is told of the operators that one thread runs, backward passes included. That slows them.
class OperatorListener {
 public:
  /// While it lives, `listener` is told, and so are those of outer scopes. With null, none is.
  class Scope {
   public:
    explicit Scope(OperatorListener* listener);
    ~Scope();
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;

   private:
    template <bool kIsEnd>
    static void tell(const at::RecordFunction& call);

    OperatorListener* listener_;
    Scope* outer_;
    std::optional<at::CallbackHandle> callback_;
    int depth_ = 0;
  };

  virtual ~OperatorListener() = default;

 protected:
  OperatorListener() = default;
  OperatorListener(OperatorListener&&) = default;
  OperatorListener& operator=(OperatorListener&&) = default;

  /// Only for operators that the thread's code calls, and not for those that they call in turn.
  virtual void before(const at::RecordFunction& call) = 0;
  /// For both kinds.
  virtual void after(const at::RecordFunction& call, bool is_outermost) = 0;

  /// Visits the dense tensors in an argument or a result.
  static void for_each_tensor(const c10::IValue& value,
                              c10::function_ref<void(const at::Tensor&)> visit);
};

}  // namespace detddp::detail
