// The types of the husk dialect.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "husk/Dialect/Husk/IR/HuskOps.h"
#include "mlir/IR/Builders.h"
#include "mlir/IR/DialectImplementation.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;
using namespace husk;

#define GET_TYPEDEF_CLASSES
#include "husk/Dialect/Husk/IR/HuskTypes.cpp.inc"

void HuskDialect::registerTypes() {
  addTypes<
#define GET_TYPEDEF_LIST
#include "husk/Dialect/Husk/IR/HuskTypes.cpp.inc"
      >();
}

bool husk::isActivationType(Type type) {
  return type.isF32() || type.isBF16() || type.isF16();
}

static ParseResult parseStrides(AsmParser &parser,
                                SmallVectorImpl<int64_t> &strides) {
  return parser.parseCommaSeparatedList(AsmParser::Delimiter::Square, [&] {
    int64_t &stride = strides.emplace_back(ShapedType::kDynamic);
    return failure(failed(parser.parseOptionalQuestion()) &&
                   parser.parseInteger(stride));
  });
}

Type husk::TensorType::parse(AsmParser &parser) {
  SMLoc start = parser.getCurrentLocation();
  SmallVector<int64_t> shape, strides;
  Type elementType;
  if (parser.parseLess() || parser.parseDimensionList(shape) ||
      parser.parseType(elementType))
    return {};

  std::string device = "cpu";
  bool conj = false, neg = false;
  while (succeeded(parser.parseOptionalComma())) {
    StringRef keyword;
    if (parser.parseOptionalKeyword(&keyword,
                                    {"strides", "device", "conj", "neg"})) {
      parser.emitError(parser.getCurrentLocation(),
                       "expected 'strides', 'device', 'conj' or 'neg'");
      return {};
    }
    if ((keyword == "strides" && parseStrides(parser, strides)) ||
        (keyword == "device" && parser.parseString(&device)))
      return {};
    conj |= keyword == "conj";
    neg |= keyword == "neg";
  }
  if (parser.parseGreater())
    return {};
  return parser.getChecked<TensorType>(start, parser.getContext(), shape,
                                       elementType, strides, device, conj, neg);
}

void husk::TensorType::print(AsmPrinter &printer) const {
  auto printExtent = [&](int64_t extent) {
    if (ShapedType::isDynamic(extent))
      printer << '?';
    else
      printer << extent;
  };
  printer << '<';
  for (int64_t size : getShape()) {
    printExtent(size);
    printer << 'x';
  }
  printer << getElementType();
  if (!isContiguous()) {
    printer << ", strides [";
    llvm::interleaveComma(getStrides(), printer, printExtent);
    printer << ']';
  }
  if (getDevice() != "cpu") {
    printer << ", device ";
    printer.printString(getDevice());
  }
  printer << (getConj() ? ", conj" : "") << (getNeg() ? ", neg" : "") << '>';
}

LogicalResult
husk::TensorType::verify(function_ref<InFlightDiagnostic()> emitError,
                         ArrayRef<int64_t> shape, Type elementType,
                         ArrayRef<int64_t> strides, StringRef device, bool conj,
                         bool neg) {
  if (!isa<IntegerType, FloatType, ComplexType>(elementType))
    return emitError() << elementType << " is not a dtype";
  if (!strides.empty() && strides.size() != shape.size())
    return emitError() << "a tensor of rank " << shape.size() << " has "
                       << strides.size() << " strides";
  return success();
}

bool husk::TensorType::hasStaticShape() const {
  return ShapedType::isStaticShape(getShape());
}

int64_t husk::TensorType::getNumElements() const {
  return ShapedType::getNumElements(getShape());
}

SmallVector<int64_t> husk::TensorType::computeStrides() const {
  if (!isContiguous())
    return llvm::to_vector(getStrides());
  SmallVector<int64_t> strides(getRank(), 1);
  for (int64_t dim = getRank() - 1; dim > 0; --dim)
    strides[dim - 1] =
        ShapedType::isStaticShape({strides[dim], getShape()[dim]})
            ? strides[dim] * getShape()[dim]
            : ShapedType::kDynamic;
  return strides;
}

husk::TensorType husk::TensorType::getView(ArrayRef<int64_t> shape) const {
  SmallVector<int64_t> strides(shape.size(), ShapedType::kDynamic);
  return get(getContext(), shape, getElementType(), strides, getDevice(),
             getConj(), getNeg());
}

LogicalResult PackedType::verify(function_ref<InFlightDiagnostic()> emitError,
                                 int64_t rows, int64_t columns,
                                 StringRef device) {
  if (rows < 1 || columns < 1)
    return emitError() << "a packed weight must not be empty, but this one is "
                       << rows << " by " << columns;
  return success();
}
