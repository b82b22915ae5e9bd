// husk-opt with one more pass, which makes every GELU the quicker
// approximation.

#include <husk/Dialect/Husk/IR/TorchBuilder.h>
#include <husk/InitAll.h>
#include <mlir/Pass/Pass.h>
#include <mlir/Tools/mlir-opt/MlirOptMain.h>

namespace {
struct ApproximateGelu final
    : mlir::PassWrapper<ApproximateGelu, mlir::OperationPass<mlir::ModuleOp>> {
  MLIR_DEFINE_EXPLICIT_INTERNAL_INLINE_TYPE_ID(ApproximateGelu)

  llvm::StringRef getArgument() const override { return "approximate-gelu"; }

  void runOnOperation() override {
    getOperation().walk([](husk::TorchOp op) {
      if (op.getMeaning() != husk::Meaning::Gelu)
        return;
      mlir::Builder builder(op);
      op.setArgumentsAttr(builder.getArrayAttr(
          {op.getArguments()[0], builder.getStringAttr("tanh")}));
    });
  }
};
} // namespace

int main(int argc, char **argv) {
  mlir::DialectRegistry registry;
  husk::registerDialects(registry);
  husk::registerPasses();
  mlir::PassRegistration<ApproximateGelu>();
  return mlir::asMainReturnCode(
      mlir::MlirOptMain(argc, argv, "own-opt\n", registry));
}
