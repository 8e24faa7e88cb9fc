"""Builds Dask graphs, and computes them on local threads."""

__lazy_modules__ = ["concurrent.futures", "dask.task_spec", "dask.threaded", "dask.typing", "uuid"]

import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import dask.threaded
from dask.task_spec import List, Task, TaskRef
from dask.typing import Key

type Graph = dict[Key, Any]


def create_task_name(verb: str) -> str:
    """Return a unique name. Without one Dask would hash the arguments, which may hold a whole image."""
    return f"distseg-{verb}-{uuid.uuid4().hex}"


def add_tasks(graph: Graph, verb: str, function: Callable[..., Any], arguments: Iterable[Sequence[Any]]) -> list[Key]:
    """Add one task to `graph` for each sequence of arguments, and return the keys of the new tasks."""
    name = create_task_name(verb)
    tasks = [Task((name, index), function, *task_arguments) for index, task_arguments in enumerate(arguments)]
    graph.update((task.key, task) for task in tasks)
    return [task.key for task in tasks]


def add_dependent_tasks(
    graph: Graph, verb: str, function: Callable[..., Any], dependencies: Iterable[Sequence[Key]]
) -> list[Key]:
    """Add one task for each sequence of keys, whose results are the task's arguments."""
    return add_tasks(graph, verb, function, ([TaskRef(key) for key in keys] for keys in dependencies))


def build_map_graph(
    function: Callable[[Any], Any], values: Iterable[Any], source_graph: Mapping[Key, Any] | None
) -> tuple[Graph, list[Key]]:
    """Return a graph that applies `function` to each value, and the key of each result.

    With a `source_graph`, each value is a list of its keys, and `function` receives the list of their results.
    `dask.delayed` is not used, because it would traverse the source graph again for each value.
    """
    graph = dict(source_graph or {})
    if source_graph is not None:
        values = (List(*map(TaskRef, keys)) for keys in values)
    return graph, add_tasks(graph, "map", function, zip(values))


def compute_on_threads(graph: Graph, keys: list[Key], thread_count: int) -> list[Any]:
    """Return the results of `keys`. No task is still running when this function returns or raises."""
    with ThreadPoolExecutor(thread_count, "distseg") as pool:
        # Global callbacks are disabled, or a notebook's registered ProgressBar would draw in every pass.
        return list(dask.threaded.get(graph, keys, pool=pool, callbacks=()))
