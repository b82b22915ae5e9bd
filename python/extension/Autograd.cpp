// What Python can't see of autograd's graph, or change in it.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Autograd.h"

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/autograd/variable.h>
#include <torch/csrc/utils/pybind.h>

#include <unordered_map>
#include <unordered_set>

namespace husk::python {
namespace {

using torch::autograd::Edge;
using torch::autograd::Node;
using torch::autograd::impl::gradient_edge;
using Tensors = std::vector<at::Tensor>;

/// The part of a graph between some inputs and some outputs. It can be cut off
/// from the rest, so that a backward pass through it neither goes on into the
/// inputs' own history nor calls their hooks.
class Subgraph {
public:
  Subgraph(const Tensors &inputs, const Tensors &outputs) {
    for (const at::Tensor &input : inputs)
      inputNumbers.try_emplace(gradient_edge(input), inputNumbers.size());
    TORCH_CHECK(inputNumbers.size() == inputs.size(),
                "two inputs have the same place in autograd's graph");
    for (const at::Tensor &output : outputs)
      roots.push_back(gradient_edge(output));
  }

  /// The numbers of the other outputs that `output` is computed from, without
  /// those that lie behind one of them.
  std::vector<size_t> findSources(size_t output) {
    std::vector<size_t> sources;
    walk({roots.at(output)}, [&](Edge &edge) {
      auto found = std::ranges::find(roots, edge);
      if (found == roots.end())
        return true;
      if (!std::ranges::count(sources, found - roots.begin()))
        sources.push_back(found - roots.begin());
      return false;
    });
    return sources;
  }

  /// Leads each edge that goes to an input to its counterpart in `leaves`.
  void cut(const Tensors &leaves) {
    walk(roots, [&](Edge &edge) {
      auto found = inputNumbers.find(edge);
      if (found != inputNumbers.end())
        moved.emplace_back(
            &edge,
            std::exchange(edge, gradient_edge(leaves.at(found->second))));
      return found == inputNumbers.end();
    });
  }

  void mend() {
    for (auto &[place, edge] : std::exchange(moved, {}))
      *place = edge;
  }

private:
  /// Calls `visit` on each edge, and follows it if that gives true.
  void walk(const std::vector<Edge> &starts,
            c10::function_ref<bool(Edge &)> visit) {
    std::unordered_set<Node *> seen;
    std::vector<Node *> waiting;
    auto reach = [&](const Edge &edge) {
      if (!inputNumbers.contains(edge) &&
          seen.insert(edge.function.get()).second)
        waiting.push_back(edge.function.get());
    };
    std::ranges::for_each(starts, reach);
    while (!waiting.empty()) {
      Node *node = waiting.back();
      waiting.pop_back();
      for (Edge &edge : node->next_edges())
        if (edge.is_valid() && visit(edge))
          reach(edge);
    }
  }

  std::unordered_map<Edge, size_t> inputNumbers;
  /// These keep the nodes alive.
  std::vector<Edge> roots;
  std::vector<std::pair<Edge *, Edge>> moved;
};

/// Whether a hook, `retain_grad` or the running `torch.autograd.grad` wants the
/// gradient that arrives over `edge`, the only one into its node.
bool isWatched(const Edge &edge) {
  Node &node = *edge.function;
  if (!node.tensor_pre_hooks().empty() || !node.retains_grad_hooks().empty())
    return true;
  const auto *plan = torch::autograd::get_current_graph_task_exec_info();
  return plan && plan->contains(&node) && plan->at(&node).captures_;
}

} // namespace

void bindAutograd(py::module_ &module) {
  py::class_<Subgraph>(module, "Subgraph")
      .def(py::init<const Tensors &, const Tensors &>())
      .def("find_sources", &Subgraph::findSources)
      .def("cut", &Subgraph::cut)
      .def("mend", &Subgraph::mend);
  py::class_<Edge>(module, "GradientEdge", py::module_local())
      .def(py::init(&gradient_edge))
      .def("is_watched", isWatched);
}

} // namespace husk::python
