"""The plain steps of random programs, batched."""

from tensorwire.dag import batched

from .random_steps import AsyncSteps, StepFailed, Steps, execution_of, hash_of


def calls_in(args, kwargs):
    """Each with its execution's number."""
    for n in range(len(args[0])):
        own = [column[n] for column in args], {name: column[n] for name, column in kwargs.items()}
        yield execution_of(own), *own


class Batches:
    """An execution's items after one that has failed do not run, as without batches."""

    def __init__(self):
        super().__init__()
        self.batches = {}

    def get_batches(self):
        """By step, the executions of each batch."""
        return self.batches

    def _calls(self, args, kwargs):
        calls = list(calls_in(args, kwargs))
        self.batches.setdefault(args[0][0].name, []).append([call[0] for call in calls])
        return calls

    def _each(self, method, args, kwargs):
        results, errors = [], {}
        for execution, own, named in self._calls(args, kwargs):
            try:
                results.append(errors.get(execution) or method(self, *own, **named))
            except StepFailed as error:
                results.append(error)
                errors[execution] = execution and error
        return results

    @batched(max_size=3)
    def call(self, /, *args, **kwargs):
        return self._each(Steps.call, args, kwargs)

    @batched(max_size=8, max_wait=0.001, size=lambda *args, **_: 1 + len(args) % 3)
    def keep(self, /, *args, **kwargs):
        return self._each(Steps.keep, args, kwargs)


class AsyncBatches(Batches):
    @batched(max_size=4, key=lambda *args, **_: hash_of(args[1:]) % 4 == 0)
    async def call_async(self, /, *args, **kwargs):
        results, errors = [], {}
        for execution, own, named in self._calls(args, kwargs):
            try:
                results.append(
                    errors.get(execution) or await AsyncSteps.call_async(self, *own, **named)
                )
            except StepFailed as error:
                results.append(error)
                errors[execution] = execution and error
        return results
