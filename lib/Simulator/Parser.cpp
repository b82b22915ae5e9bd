// Reads the kernels and variables of a PTX text.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Numbers.h"
#include "Syntax.h"

#include <algorithm>
#include <charconv>
#include <utility>

namespace husk::simulator {

/// Larger than any memory but the global one, and small enough to allocate.
static constexpr uint64_t kMaxCount = 1 << 24;

uint64_t parseNumber(std::string_view text) {
  bool isNegative = text.starts_with('-');
  std::string_view digits = text.substr(isNegative);
  digits.remove_suffix(digits.ends_with('U'));
  int base = digits.size() > 1 && digits[0] == '0' ? 8 : 10;
  if (base == 8 && !std::isdigit(digits[1])) {
    // "0f" and "0d" give the bits of a float, in hexadecimal.
    base = std::tolower(digits[1]) == 'b' ? 2 : 16;
    digits.remove_prefix(2);
  }
  uint64_t value = 0;
  auto [end, error] =
      std::from_chars(digits.begin(), digits.end(), value, base);
  if (error != std::errc() || end != digits.end())
    fail("expected a number, but found '", text, "'");
  return isNegative ? -value : value;
}

namespace {

class Parser {
public:
  explicit Parser(std::string_view text) : rest(text) {}

  std::map<std::string, KernelSyntax> parseModule();

  size_t line = 1;

private:
  void skipBlanks();
  std::string take();
  bool accept(std::string_view wanted) {
    return token == wanted && !take().empty();
  }
  void expect(std::string_view wanted);
  void skipLine();
  uint64_t takeCount();

  Variable parseVariable(Space space);
  void parseRegisters(KernelSyntax &kernel);
  std::string parseAtom() { return accept("-") ? "-" + take() : take(); }
  Operand parseOperand();
  void parseStatement(KernelSyntax &kernel);
  void parseKernel(KernelSyntax &kernel);
  std::optional<Space> acceptSpace();

  std::string_view rest;
  /// The next one, and empty at the end of the text.
  std::string_view token = "start";
};

} // namespace

void Parser::skipBlanks() {
  while (!rest.empty()) {
    size_t length = std::isspace(static_cast<unsigned char>(rest[0])) != 0;
    if (rest.starts_with("//"))
      length = std::min(rest.find('\n'), rest.size());
    else if (rest.starts_with("/*"))
      length = std::min(rest.find("*/"), rest.size() - 2) + 2;
    if (length == 0)
      return;
    line += std::ranges::count(rest.substr(0, length), '\n');
    rest.remove_prefix(length);
  }
}

std::string Parser::take() {
  if (token.empty())
    fail("the text ends too soon");
  skipBlanks();
  size_t length = 0;
  while (length < rest.size()) {
    unsigned char next = rest[length];
    bool isScope = rest.substr(length).starts_with("::");
    if (!isScope && !std::isalnum(next) &&
        std::string_view("_$%.").find(next) == std::string_view::npos)
      break;
    length += isScope ? 2 : 1;
  }
  std::string taken(
      std::exchange(token, rest.substr(0, std::max<size_t>(length, 1))));
  rest.remove_prefix(token.size());
  return taken;
}

void Parser::expect(std::string_view wanted) {
  if (!accept(wanted))
    fail("expected '", wanted, "', but found '", token, "'");
}

void Parser::skipLine() {
  rest.remove_prefix(std::min(rest.find('\n'), rest.size()));
  take();
}

uint64_t Parser::takeCount() {
  uint64_t count = parseNumber(take());
  if (count > kMaxCount)
    fail("a size of ", count, " is too large");
  return count;
}

std::optional<Space> Parser::acceptSpace() {
  for (auto [name, space] : {std::pair(".global", Space::Global),
                             {".shared", Space::Shared},
                             {".local", Space::Local},
                             {".const", Space::Const}})
    if (accept(name))
      return space;
  return std::nullopt;
}

Variable Parser::parseVariable(Space space) {
  Variable variable;
  variable.space = space;
  bool isPointer = false;
  while (token.starts_with('.')) {
    if (accept(".align")) {
      // After `.ptr`, it is about what the variable points to.
      uint64_t alignment = takeCount();
      variable.alignment =
          isPointer ? variable.alignment : std::max<uint64_t>(alignment, 1);
    } else if (accept(".ptr")) {
      isPointer = true;
    } else if (!acceptSpace()) {
      variable.type = take().substr(1);
    }
  }
  std::optional<Type> type = Type::parse(variable.type);
  if (!type)
    fail("a variable can't have the type '", variable.type, "'");
  size_t bytes = variable.size = type->getBytes();
  variable.alignment = std::max(variable.alignment, bytes);
  variable.name = take();
  if (accept("[")) {
    variable.size *= token == "]" ? 0 : takeCount();
    expect("]");
  }
  if (accept("=")) {
    Operand values = parseOperand();
    for (const std::string &text : values.parts)
      for (size_t byte = 0; byte < bytes; ++byte)
        variable.initial.push_back(
            static_cast<std::byte>(parseNumber(text) >> 8 * byte));
    variable.size = std::max(variable.size, variable.initial.size());
  }
  return variable;
}

void Parser::parseRegisters(KernelSyntax &kernel) {
  while (token.starts_with('.'))
    take();
  do {
    std::string name = take();
    if (!accept("<")) {
      kernel.registers.insert(name);
      continue;
    }
    for (uint64_t number = takeCount(); number > 0; --number)
      kernel.registers.insert(name + std::to_string(number - 1));
    expect(">");
  } while (accept(","));
  expect(";");
}

Operand Parser::parseOperand() {
  Operand operand;
  operand.isNegated = accept("!");
  bool isList = accept("{"), isAddress = !isList && accept("[");
  do
    operand.parts.push_back(parseAtom());
  while (accept(isList ? "," : "|"));
  if (accept("+") || token == "-")
    operand.offset = static_cast<int64_t>(parseNumber(parseAtom()));
  if (isList || isAddress)
    expect(isList ? "}" : "]");
  return operand;
}

void Parser::parseStatement(KernelSyntax &kernel) {
  Statement statement;
  statement.line = line;
  if (accept("@")) {
    statement.predicate.isNegated = accept("!");
    statement.predicate.parts = {take()};
  }
  statement.opcode = take();
  if (accept(":")) {
    if (!kernel.labels.try_emplace(statement.opcode, kernel.statements.size())
             .second)
      fail("the label ", statement.opcode, " is defined twice");
    return;
  }
  if (token != ";") {
    do
      statement.operands.push_back(parseOperand());
    while (accept(","));
  }
  expect(";");
  kernel.statements.push_back(std::move(statement));
}

void Parser::parseKernel(KernelSyntax &kernel) {
  if (accept("(")) {
    for (; !accept(")"); accept(",")) {
      expect(".param");
      kernel.variables.push_back(parseVariable(Space::Param));
    }
  }
  while (!accept("{"))
    take(); // Hints such as `.maxntid`.

  // Inner scopes only declare temporaries, so they share the kernel's names.
  for (size_t depth = 1; depth > 0;) {
    if (accept("{")) {
      ++depth;
    } else if (accept("}")) {
      --depth;
    } else if (accept(".reg")) {
      parseRegisters(kernel);
    } else if (token == ".loc" || token == ".pragma") {
      skipLine();
    } else if (std::optional<Space> space = acceptSpace()) {
      kernel.variables.push_back(parseVariable(*space));
      expect(";");
    } else if (token.starts_with('.')) {
      fail("the directive ", token, " is not supported");
    } else {
      parseStatement(kernel);
    }
  }
}

std::map<std::string, KernelSyntax> Parser::parseModule() {
  std::map<std::string, KernelSyntax> kernels;
  std::vector<Variable> variables;
  for (take(); !token.empty();) {
    if (token == ".version" || token == ".target" || token == ".file") {
      skipLine();
    } else if (accept(".address_size")) {
      expect("64");
    } else if (accept(".entry")) {
      KernelSyntax &kernel = kernels[take()];
      kernel.variables = variables;
      parseKernel(kernel);
    } else if (std::optional<Space> space = acceptSpace()) {
      variables.push_back(parseVariable(*space));
      expect(";");
    } else if (!accept(".visible") && !accept(".extern") && !accept(".weak")) {
      fail("'", token, "' is not supported outside a kernel");
    }
  }
  return kernels;
}

std::map<std::string, KernelSyntax> parse(std::string_view ptx) {
  Parser parser(ptx);
  try {
    return parser.parseModule();
  } catch (const Fault &fault) {
    fail("line ", parser.line, ": ", fault.what());
  }
}

} // namespace husk::simulator
