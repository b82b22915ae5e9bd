// The attributes that every tensor has from PyTorch's C++ base class.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "husk/Dialect/Husk/IR/TensorAttributes.h"
#include "llvm/Support/FormatVariadic.h"

using namespace mlir;
using namespace husk;

using Text = std::optional<std::string>;

static Text spellRank(husk::TensorType type) {
  return std::to_string(type.getRank());
}

static Text spellShape(husk::TensorType type) {
  if (!type.hasStaticShape())
    return std::nullopt;
  return llvm::formatv("torch.Size([{0}])",
                       llvm::iterator_range(type.getShape()));
}

static Text spellItemSize(husk::TensorType type) {
  auto complex = dyn_cast<ComplexType>(type.getElementType());
  unsigned bits = complex ? 2 * complex.getElementType().getIntOrFloatBitWidth()
                          : type.getElementType().getIntOrFloatBitWidth();
  return std::to_string(llvm::divideCeil(bits, 8));
}

static Text spellIsOn(husk::TensorType type, StringRef device) {
  return type.getDevice().split(':').first == device ? "True" : "False";
}

static Text spellFalse(husk::TensorType) { return "False"; }

static constexpr bool kReadOnly = false, kWritable = true;

// test/python/test_object_model.py compares this with the installed torch.
static constexpr TensorAttribute kAttributes[] = {
    {"T", kReadOnly, aten::NumpyT},
    {"H", kReadOnly, aten::MatrixH},
    {"mT", kReadOnly, aten::MT},
    {"mH", kReadOnly, aten::MH},
    {"data", kWritable, aten::Detach},
    {"real", kWritable, aten::Real},
    {"imag", kWritable, aten::Imag},

    {"shape", kReadOnly, "", spellShape},
    {"ndim", kReadOnly, "", spellRank},
    {"itemsize", kReadOnly, "", spellItemSize},
    {"layout", kReadOnly, "",
     [](husk::TensorType) { return Text("torch.strided"); }},
    {"is_cpu", kReadOnly, "",
     [](husk::TensorType type) { return spellIsOn(type, "cpu"); }},
    {"is_cuda", kReadOnly, "",
     [](husk::TensorType type) { return spellIsOn(type, "cuda"); }},
    {"is_meta", kReadOnly, "",
     [](husk::TensorType type) { return spellIsOn(type, "meta"); }},
    {"is_mkldnn", kReadOnly, "", spellFalse},
    {"is_nested", kReadOnly, "", spellFalse},
    {"is_quantized", kReadOnly, "", spellFalse},
    {"is_sparse", kReadOnly, "", spellFalse},
    {"is_sparse_csr", kReadOnly, "", spellFalse},

    {"device"},
    {"dtype"},
    {"nbytes"},
    {"name"},
    {"is_ipu"},
    {"is_maia"},
    {"is_mps"},
    {"is_mtia"},
    {"is_vulkan"},
    {"is_xla"},
    {"is_xpu"},
    {"grad_fn"},
    {"is_leaf"},
    {"output_nr"},
    {"retains_grad"},
    {"_base"},
    {"_cdata"},
    {"_version"},
    {"grad", kWritable},
    {"grad_dtype", kWritable},
    {"requires_grad", kWritable},
    {"volatile", kWritable}};

const TensorAttribute *husk::findTensorAttribute(StringRef name) {
  const auto *found =
      llvm::find_if(kAttributes, [&](const TensorAttribute &row) {
        return row.name == name;
      });
  return found == std::end(kAttributes) ? nullptr : found;
}
