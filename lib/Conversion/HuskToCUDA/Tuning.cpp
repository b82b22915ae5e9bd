// The schedules that were measured to be fastest on a GPU.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Tuning.h"
#include "llvm/Support/JSON.h"
#include "llvm/Support/MemoryBuffer.h"

using namespace llvm;

namespace husk::cuda {
namespace {

struct Line {
  std::string codes;
  int64_t outputs = 0, inputs = 0;
  Tier tier;
};

bool fromJSON(const json::Value &value, Line &line, json::Path path) {
  constexpr int64_t kMaxStages = 16, kMaxSplits = 256;
  Tier &tier = line.tier;
  json::ObjectMapper fields(value, path);
  auto require = [&](bool holds, StringRef field, StringLiteral rule) {
    if (!holds)
      path.field(field).report(rule);
    return holds;
  };
  return fields && fields.map("codes", line.codes) &&
         fields.map("outputs", line.outputs) &&
         fields.map("inputs", line.inputs) &&
         fields.map("rows", tier.maxRows) &&
         fields.map("tile", tier.tileRows) &&
         fields.map("stages", tier.stages) &&
         fields.map("splits", tier.splits) &&
         require(tier.maxRows > 0, "rows", "expected at least 1") &&
         require(is_contained({8, 16, 32, 64, 128}, tier.tileRows), "tile",
                 "expected 8, 16, 32, 64 or 128") &&
         require(tier.stages >= 2 && tier.stages <= kMaxStages, "stages",
                 "expected 2 to 16") &&
         require(tier.splits >= 1 && tier.splits <= kMaxSplits, "splits",
                 "expected 1 to 256");
}

} // namespace

Expected<Tuning> Tuning::parse(StringRef text) {
  text.consume_front("\xEF\xBB\xBF"); // Editors on Windows add this mark.
  Expected<json::Value> table = json::parse(text);
  if (!table)
    return table.takeError();
  json::Path::Root root("table");
  json::ObjectMapper fields(*table, root);
  std::vector<Line> lines;
  if (!fields || !fields.map("schedules", lines))
    return root.getError();

  sort(lines, [](const Line &a, const Line &b) {
    return a.tier.maxRows < b.tier.maxRows;
  });
  Tuning tuning;
  for (const auto &[codes, outputs, inputs, tier] : lines) {
    std::vector<Tier> &own = tuning.tiers[{codes, outputs, inputs}];
    if (!own.empty() && own.back().maxRows == tier.maxRows)
      return createStringError("it has two schedules for " + codes + ", " +
                               Twine(outputs) + " x " + Twine(inputs) +
                               " and " + Twine(tier.maxRows) + " rows");
    own.push_back(tier);
  }
  return tuning;
}

Expected<Tuning> Tuning::getBuiltIn(int capability) {
  // CMake makes an entry of each file in the folder Tuned.
  const std::map<int, StringRef> tables = {
#include "HuskTunedTables.inc"
  };
  auto found = tables.find(capability);
  return found == tables.end() ? Tuning() : parse(found->second);
}

Expected<Tuning> Tuning::read(StringRef path) {
  auto file = MemoryBuffer::getFile(path);
  Expected<Tuning> tuning =
      file ? parse((*file)->getBuffer()) : errorCodeToError(file.getError());
  if (!tuning)
    return createFileError(path, tuning.takeError());
  return tuning;
}

ArrayRef<Tier> Tuning::find(StringRef codes, int64_t outputs,
                            int64_t inputs) const {
  auto found = tiers.find({codes.str(), outputs, inputs});
  if (found == tiers.end())
    return {};
  return found->second;
}

} // namespace husk::cuda
