"""The rules for which values a step can take, and the errors that explain them."""

from collections.abc import Iterable

from ...errors import CompileError
from ...nodes.patterns import Pattern, leaves
from ..flow import Fixed
from .tasks import EXECUTION, Context, Guards, Iterated, Scope, Source, is_prefix


def check_visible(user: str, source: Source, guards: Guards) -> None:
    if not is_prefix(source.guards, guards):
        raise CompileError(
            f"{user} uses {source.label} outside the branch that it was bound in, of the cond at "
            f"{source.guards[-1].line}; return it from the branch, and use what cond gives"
        )


def scope_of(user: str, patterns: Iterable[Pattern], context: Context) -> Scope:
    """Of a task with these arguments."""
    scope = context.scope
    for leaf in leaves(patterns):
        if isinstance(leaf, Fixed):
            continue
        if isinstance(leaf, Iterated):
            raise CompileError(
                f"{user} cannot take {leaf.label}: only an `async def` step takes an iterator"
            )
        check_visible(user, leaf, context.guards)
        if leaf.scope is EXECUTION or leaf.scope is scope:
            continue
        if context.loop is not None:
            raise CompileError(
                f"{user} is in a loop, which cannot take {leaf.label}, a stream from {leaf.scope}; "
                "pass it whole, with collect()"
            )
        if scope is not EXECUTION:
            raise CompileError(
                f"{user} cannot pair the items of {scope} with those of {leaf.scope}: they are "
                "different streams, which need not be equally long. Pass one of them whole, with "
                "collect()"
            )
        scope = leaf.scope
    return scope


def check_may_stream(user: str, context: Context) -> None:
    """For what starts or ends a stream."""
    if context.scope is EXECUTION:
        return
    if context.loop is not None:
        raise CompileError(
            f"{user} is inside {context.loop}, and a loop cannot contain a stream or another loop; "
            "return a list instead, or bind it outside the block"
        )
    raise CompileError(
        f"{user} is in a branch that is chosen for each item of {context.scope}, and such a "
        "branch cannot contain a stream or a loop; return a list instead"
    )


def only_stream(user: str, pattern: Pattern, context: Context) -> Source:
    """The argument of `collect`, `last` or `iterator`."""
    is_stream = scope_of(user, [pattern], Context(guards=context.guards)) is not EXECUTION
    if not (is_stream and isinstance(pattern, Source)):
        raise CompileError(
            f"{user} needs one stream, such as a generator's, a loop's or that of each(), and was "
            f"given {'several' if is_stream else 'a single value'}"
        )
    return pattern
