// The attributes of the husk dialect.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "husk/Dialect/Husk/IR/HuskOps.h"
#include "mlir/IR/Builders.h"
#include "mlir/IR/DialectImplementation.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;
using namespace husk;

#define GET_ATTRDEF_CLASSES
#include "husk/Dialect/Husk/IR/HuskAttrs.cpp.inc"

void HuskDialect::registerAttributes() {
  addAttributes<
#define GET_ATTRDEF_LIST
#include "husk/Dialect/Husk/IR/HuskAttrs.cpp.inc"
      >();
}

/// Null and unsupported types both give `Absent`.
static PlaneType toPlaneType(Type type) {
  if (!type)
    return PlaneType::Absent;
  if (type.isSignlessInteger(8))
    return PlaneType::I8;
  if (type.isUnsignedInteger(8))
    return PlaneType::U8;
  if (type.isBF16())
    return PlaneType::BF16;
  if (type.isF16())
    return PlaneType::F16;
  return type.isF32() ? PlaneType::F32 : PlaneType::Absent;
}

static std::optional<Coding> toCoding(StringAttr name) {
  if (!name)
    return Coding::Integer;
  const auto *found = llvm::find(kCodingNames, std::string_view(name.strref()));
  if (found == kCodingNames.end())
    return std::nullopt;
  return static_cast<Coding>(found - kCodingNames.begin());
}

static LogicalResult
verifyPlaneTypes(function_ref<InFlightDiagnostic()> emitError,
                 ArrayRef<Type> types) {
  for (Type type : types)
    if (type && toPlaneType(type) == PlaneType::Absent)
      return emitError() << "a plane holds i8, ui8, bf16, f16 or f32, not "
                         << type;
  return success();
}

LogicalResult CodedAttr::verify(function_ref<InFlightDiagnostic()> emitError,
                                int64_t bits, StringAttr codingName, Type scale,
                                Type offset) {
  std::optional<Coding> coding = toCoding(codingName);
  if (!coding || coding == Coding::Table || coding == Coding::Sparse)
    return emitError() << "a plane can't have the coding " << codingName;
  if (bits < (coding >= Coding::E4M3 ? 8 : 1) || bits > 8)
    return emitError() << "these codes of a plane can't have " << bits
                       << " bits";
  return verifyPlaneTypes(emitError, {scale, offset});
}

LogicalResult BookAttr::verify(function_ref<InFlightDiagnostic()> emitError,
                               int64_t columns, int64_t bits, int64_t signs,
                               int64_t mirror) {
  if ((columns != 4 && columns != 8) ||
      (signs != 0 && signs != 7 && signs != 8))
    return emitError() << "a book has 4 or 8 columns, and 0, 7 or 8 signs";
  if (bits < 1 || bits > Book::kMaxBits || mirror < 0 || mirror > 15 ||
      Book{columns, bits, signs}.getFieldBits() > Book::kMaxFieldBits)
    return emitError() << "a book can't have " << bits
                       << " bits and a mirror of " << mirror;
  return success();
}

LogicalResult LayoutAttr::verify(function_ref<InFlightDiagnostic()> emitError,
                                 int64_t bits, int64_t group, int64_t base,
                                 int64_t spacing, StringAttr codingName,
                                 Type scale, Type zero, Type offset, bool order,
                                 bool factors, CodedAttr codedScale,
                                 CodedAttr codedZero, CodedAttr codedOffset,
                                 int64_t run, BookAttr book) {
  if (bits < 1 || bits > 8)
    return emitError() << "codes are packed in 1 to 8 bits, not " << bits;
  if (group < 0)
    return emitError() << "the group size must not be negative, but is "
                       << group;
  std::optional<Coding> coding = toCoding(codingName);
  if (!coding || coding == Coding::E8M0)
    return emitError() << "there is no coding called " << codingName;
  PackedLayout layout{.bits = bits, .coding = *coding};
  if ((layout.isFloat8() && bits != 8) ||
      (coding == Coding::Table && !layout.isNarrow()))
    return emitError() << "the coding " << codingName << " cannot have " << bits
                       << " bits";
  if (coding != Coding::Integer && (base != 0 || spacing != 1))
    return emitError() << "only integer codes have a base and a spacing";
  constexpr int64_t kMax = PackedLayout::kMaxValue;
  if (spacing < 1 || spacing > kMax || base < -kMax ||
      base > kMax - spacing * ((1 << bits) - 1))
    return emitError() << "a base of " << base << " and a spacing of "
                       << spacing << " could overflow the sums";
  if ((scale && codedScale) || (zero && codedZero) || (offset && codedOffset))
    return emitError() << "a plane has a type or codes, not both";
  if (run < 0 || (!group && (codedScale || codedZero || codedOffset)))
    return emitError() << "planes with codes need groups, and runs of them";
  if (book && (!layout.isNarrow() || group % PackedLayout::kStepColumns))
    return emitError()
           << "a book needs codes of at most 4 bits, in groups of a "
              "multiple of 8";
  return verifyPlaneTypes(emitError, {scale, zero, offset});
}

PackedLayout LayoutAttr::getValue() const {
  auto getCoded = [](CodedAttr own) {
    return own ? CodedPlane{own.getBits(),
                            toCoding(own.getCoding()).value_or(Coding::Integer),
                            toPlaneType(own.getScale()),
                            toPlaneType(own.getOffset())}
               : CodedPlane();
  };
  BookAttr book = getBook();
  return {.bits = getBits(),
          .group = getGroup(),
          .base = getBase(),
          .spacing = getSpacing(),
          .coding = toCoding(getCoding()).value_or(Coding::Integer),
          .planes = {toPlaneType(getScale()), toPlaneType(getZero()),
                     toPlaneType(getOffset())},
          .hasOrder = getOrder(),
          .hasFactors = getFactors(),
          .coded = {getCoded(getCodedScale()), getCoded(getCodedZero()),
                    getCoded(getCodedOffset())},
          .run = getRun(),
          .book = book ? Book{book.getColumns(), book.getBits(),
                              book.getSigns(), book.getMirror()}
                       : Book()};
}

LayoutAttr LayoutAttr::from(Location loc, const PackedLayout &layout) {
  Builder b(loc.getContext());
  std::array<Type, 6> types = {
      Type(),          b.getI8Type(),  b.getIntegerType(8, false),
      b.getBF16Type(), b.getF16Type(), b.getF32Type()};
  auto getType = [&](PlaneType type) {
    return types[std::min(static_cast<size_t>(type), types.size() - 1)];
  };
  auto spell = [&](Coding coding) {
    return coding == Coding::Integer
               ? StringAttr()
               : b.getStringAttr(coding <= Coding::MAX ? getName(coding) : "");
  };
  bool isValid = true;
  auto complain = [&] {
    isValid = false;
    return emitError(loc);
  };
  auto getCoded = [&](const CodedPlane &own) {
    return own ? CodedAttr::getChecked(complain, b.getContext(), own.bits,
                                       spell(own.coding), getType(own.scale),
                                       getType(own.offset))
               : CodedAttr();
  };
  const Book &book = layout.book;
  LayoutAttr checked = getChecked(
      complain, b.getContext(), layout.bits, layout.group, layout.base,
      layout.spacing, spell(layout.coding), getType(layout.planes[Scale]),
      getType(layout.planes[Zero]), getType(layout.planes[Offset]),
      layout.hasOrder, layout.hasFactors, getCoded(layout.coded[Scale]),
      getCoded(layout.coded[Zero]), getCoded(layout.coded[Offset]), layout.run,
      book ? BookAttr::getChecked(complain, b.getContext(), book.columns,
                                  book.bits, book.signs, book.mirror)
           : BookAttr());
  return isValid ? checked : LayoutAttr();
}

/// One of `names`, which flatc ends with a null. The first stands for none.
template <typename Enum>
static ParseResult parseEnum(AsmParser &parser, const char *const *names,
                             Enum &value) {
  StringRef word;
  if (parser.parseKeyword(&word))
    return failure();
  for (size_t number = 1; names[number]; ++number) {
    if (word == names[number]) {
      value = static_cast<Enum>(number);
      return success();
    }
  }
  return parser.emitError(parser.getNameLoc(), "an obstacle can't have '")
         << word << "'";
}

Attribute ObstacleAttr::parse(AsmParser &parser, Type) {
  Obstacle own;
  if (parser.parseLess() ||
      parseEnum(parser, schema::EnumNamesCause(), own.cause) ||
      (succeeded(parser.parseOptionalKeyword("in")) &&
       parseEnum(parser, schema::EnumNamesTerm(), own.term)))
    return {};
  std::ignore = parser.parseOptionalString(&own.detail);
  return parser.parseGreater() ? Attribute() : get(parser.getContext(), own);
}

void ObstacleAttr::print(AsmPrinter &printer) const {
  printer << '<' << EnumNameCause(getCause());
  if (getTerm() != Term::Whole)
    printer << " in " << EnumNameTerm(getTerm());
  if (!getDetail().empty()) {
    printer << ' ';
    printer.printString(getDetail());
  }
  printer << '>';
}
