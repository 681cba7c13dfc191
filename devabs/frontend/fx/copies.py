"""Copies a graph that a compiler, or one of our passes, is about to change."""

from torch.fx import Graph, GraphModule, Node


def copied_whole(module: GraphModule) -> GraphModule:
    """The copy has all that Dynamo has noted on the graph, and shares its submodules and constants."""
    graph, twins = Graph(), dict[Node, Node]()
    graph.output(graph.graph_copy(module.graph, twins))
    for node in module.graph.find_nodes(op="placeholder"):
        vars(twins[node]).update({name: value for name, value in vars(node).items() if name == "_dynamo_source"})
    copy = GraphModule(module, graph)
    copy.meta.update(module.meta)
    vars(copy).update({name: value for name, value in vars(module).items() if name not in vars(copy)})
    return copy


def copied_bare(module: GraphModule) -> GraphModule:
    """The copy keeps only its source lines, and so holds no example tensor alive."""
    graph = Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    for node in graph.nodes:
        node.meta = {key: value for key, value in node.meta.items() if key == "stack_trace"}
    return GraphModule(module, graph)
