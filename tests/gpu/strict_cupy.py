"""Stands in for CuPy's arrays on the simulated GPU, and has the limits of CuPy 13 and 14.

NumPy computes, in simulated memory and on CuPy's current stream, so a race with torch's stream is a
violation. As much as needs no device is CuPy's own: the dispatch of ufuncs, their choice of a loop,
`where`, `clip`, the flags, and an ElementwiseKernel's parameters and types.
"""

import math
import sys
import threading
from functools import partial
from types import SimpleNamespace

import cupy
import numpy as np
import torch
from cupy._core.core import _ndarray_base
from cupy._core.flags import Flags
from numpy.lib.mixins import NDArrayOperatorsMixin

from tensorwire.arrays import backends
from tensorwire.channels import AcceleratorContext
from tensorwire.channels.testing import gpus, memory, streams
from tensorwire.channels.testing.tensor import SimTensor, _access, _host_view

_dispatcher = _ndarray_base.__new__(_ndarray_base)
_cupys_array = cupy.ndarray
_WEAK = (int, float, complex)
_LEGACY, _PER_THREAD = 1, 2
#: The name of each kernel and copy.
launches = []
cuda = cupy.cuda


class _Thread(threading.local):
    def __init__(self):
        #: By device.
        self.current, self.own_default = {}, {}
        self.entered = []


_thread = _Thread()


class Device:
    """The current device is CUDA's, and so the same as torch's."""

    def __init__(self, device=None):
        self.id = gpus.index_of(device)
        self._context = torch.cuda.device(self.id)

    def use(self):
        torch.cuda.set_device(self.id)

    def __enter__(self):
        self._context.__enter__()

    def __exit__(self, *_):
        self._context.__exit__()


class Stream:
    """Unlike CUDA's, it never waits for the legacy default stream, as if it were non-blocking."""

    def __init__(self, null=False, non_blocking=False, ptds=False):
        self.device_id = -1 if null or ptds else gpus.current.index
        self.ptr = 0 if null else _PER_THREAD if ptds else torch.cuda.Stream().cuda_stream

    def __eq__(self, other):
        return self.ptr == other.ptr

    def use(self):
        if self.device_id not in (-1, gpus.current.index):
            raise RuntimeError("this stream was made on another device than the current one")
        _thread.current[gpus.current.index] = self
        return self

    def __enter__(self):
        _thread.entered.append(get_current_stream())
        return self.use()

    def __exit__(self, *_):
        _thread.entered.pop().use()

    def record(self):
        return _simulated(self.ptr).record_event()

    def wait_event(self, event):
        _simulated(self.ptr).wait_event(event)

    def synchronize(self):
        _simulated(self.ptr).synchronize()


Stream.null, Stream.ptds = Stream(null=True), Stream(ptds=True)


def get_current_stream():
    return _thread.current.get(gpus.current.index, Stream.null)


def _simulated(pointer=None):
    pointer, index = get_current_stream().ptr if pointer is None else pointer, gpus.current.index
    if pointer != _PER_THREAD:
        return streams.from_handle(0 if pointer == _LEGACY else pointer, index)
    if index not in _thread.own_default:
        _thread.own_default[index] = torch.cuda.Stream()
    _thread.own_default[index].wait_stream(torch.cuda.default_stream())
    return _thread.own_default[index]


def install(_actor):
    """For good, in an actor that simulates a GPU."""
    device = AcceleratorContext.get().default_device()
    backends.choose = lambda: backends.CupyBackend(device, sys.modules[__name__])
    SimTensor.__dlpack__ = _export_tensor
    for own in (ndarray, empty, asarray, copyto, from_dlpack):
        setattr(cupy, own.__name__, own)
    for own in (Device, Stream, get_current_stream):
        setattr(cuda, own.__name__, own)
    cuda.runtime.getDevice = torch.cuda.current_device
    cuda.driver.ctxGetCurrent = lambda: 1


def __getattr__(name):
    found = getattr(cupy, name, None)
    if not isinstance(found, cupy.ufunc):
        raise AttributeError(name)
    return found


def _launch(name, reads=(), writes=(), action=None):
    """Without an action, the caller does the work, and so waits for transfers into its operands."""
    used = [(one, False) for one in reads if isinstance(one, ndarray)]
    used += [(one, True) for one in writes]
    if any(one.device.id != gpus.current.index for one, _ in used):
        raise ValueError(f"an array of {name} is on another device than the current one")
    launches.append(name)
    accesses = [_access(one._owner, writes) for one, writes in used]
    memory.enqueue(_simulated(), f"CuPy's {name}", accesses)
    if action:
        action()


def _values(operand):
    if isinstance(operand, ndarray):
        return operand._host
    if not isinstance(operand, (*_WEAK, np.generic)):
        raise TypeError(f"a kernel cannot take {type(operand)}")
    return operand


def _new(values, name, reads=()):
    values = np.asarray(values)
    result = empty(values.shape, values.dtype)
    _launch(name, reads, [result])
    result._host[...] = values
    return result


def _computed(function, *operands, **options):
    with np.errstate(all="ignore"):  # a GPU reports none
        return _new(function(*map(_values, operands), **options), function.__name__, operands)


def empty(shape, dtype=float):
    dtype, shape = np.dtype(dtype), shape if isinstance(shape, tuple) else (shape,)
    with torch.cuda.stream(_simulated()):  # its pool reuses memory for that stream alone
        owner = torch.empty(math.prod(shape) * dtype.itemsize, dtype=torch.uint8, device="cuda")
    return ndarray(_host_view(owner).numpy().view(dtype).reshape(shape), owner)


def empty_like(array):
    return empty(array.shape, array.dtype)


def arange(start, stop, step):
    return _new(np.arange(start, stop, step), "arange")


def asarray(value):
    if isinstance(value, ndarray):
        return value
    value = np.asarray(value)
    if value.dtype.char not in "?bhilqBHILQefdFDV":  # which CuPy 13 does not check in `empty`
        _cupys_array(0, value.dtype)  # raises before it needs a device
    if value.ndim:
        return _new(value, "copy from the host")
    result = empty((), value.dtype)
    result[...] = value
    return result


def _export_tensor(tensor, *, stream=-1):
    """With torch's refusals. The capsule is a list, which its taker empties."""
    if tensor.requires_grad or tensor.is_conj() or tensor.device.index != gpus.current.index:
        raise BufferError("torch does not export this tensor, or not with this device current")
    if stream in (0, _PER_THREAD):
        raise BufferError(f"torch does not take stream {stream}")
    if stream != -1:
        _simulated(stream or _LEGACY).wait_stream(torch.cuda.current_stream())
    return [tensor]


def from_dlpack(source):
    if isinstance(source, torch.Tensor):
        if not source.is_cuda:
            raise TypeError("CuPy imports no tensor from the host")
        with Device(source.device.index):
            source = source.__dlpack__(stream=get_current_stream().ptr or _LEGACY)
    tensor = source.pop()
    return ndarray(_host_view(tensor).numpy(), tensor)


def copyto(dst, src, casting="same_kind", where=None):
    if not isinstance(dst, ndarray):
        raise TypeError("only get() copies to the host")
    mask = True if where is None else _values(where)
    copy = partial(np.copyto, dst._host, _values(src), casting, mask)
    _launch("copyto", [src, where], [dst], copy)


def _isclose(a, b, rtol=1e-5, atol=1e-8, equal_nan=False):
    return _computed(np.isclose, asarray(a), asarray(b), rtol, atol, equal_nan)


_FUNCTIONS = {
    np.copyto: copyto,
    np.where: cupy.where,
    np.clip: cupy.clip,
    np.isclose: _isclose,
    np.round: lambda a, decimals=0: _computed(np.round, a, decimals),
    np.real: lambda a: a._view(a._host.real) if a.dtype.kind == "c" else a,
    np.imag: lambda a: a._view(a._host.imag) if a.dtype.kind == "c" else _computed(np.imag, a),
}


def _loop_of(ufunc, inputs, dtype):
    if dtype is not None:
        loop = ufunc._ops._guess_routine_from_dtype(np.dtype(dtype))
    else:
        if any(isinstance(one, ndarray) for one in inputs):  # CuPy 13 goes by a scalar's value
            inputs = [one.item() if isinstance(one, np.number) else one for one in inputs]
        kinds = tuple(np.result_type(_values(one)) for one in inputs)
        weak = tuple(type(one) in _WEAK and type(one) for one in inputs)
        loop = ufunc._ops._guess_routine_from_in_types(kinds, weak)
    if loop is None:
        raise TypeError(f"{ufunc.name} has no loop for these dtypes")
    return loop.in_types


def _run_ufunc(ufunc, *args, out=None, dtype=None, casting="same_kind"):
    inputs, outputs = args[: ufunc.nin], args[ufunc.nin :] if out is None else (out,)
    if not all(isinstance(one, ndarray) for one in outputs):
        raise TypeError("an output must be on the device")
    kinds = _loop_of(ufunc, inputs, dtype)
    values = [np.asarray(_values(one), kind) for one, kind in zip(inputs, kinds, strict=True)]
    with np.errstate(all="ignore"):
        results = getattr(np, ufunc.name.removeprefix("cupy_"))(*values)
    return _deliver(results if ufunc.nout > 1 else [results], ufunc.name, inputs, outputs, casting)


def _run_kernel(kernel, *args):
    """Its operation must be Python too, such as `z = x * y; w += z`."""
    inputs, outputs = args[: kernel.nin], args[kernel.nin :]
    given = tuple(one.dtype if isinstance(one, ndarray) else None for one in inputs)
    kinds, out_kinds, _ = kernel._decide_params_type(given, tuple(one.dtype for one in outputs))
    shape = np.broadcast_shapes(*(np.shape(_values(one)) for one in args))
    outputs = outputs or [empty(shape, kind) for kind in out_kinds]
    arguments = zip(kernel.params, (*inputs, *outputs), kinds + out_kinds, strict=False)
    names = {parameter.name: np.array(_values(one), kind) for parameter, one, kind in arguments}
    exec(kernel.operation, {}, names)
    results = [names[parameter.name] for parameter in kernel.out_params]
    return _deliver(results, kernel.name, inputs, outputs, "unsafe")


def _deliver(results, name, inputs, outputs, casting):
    outputs = outputs or [empty(np.shape(result), result.dtype) for result in results]
    _launch(name, inputs, outputs)
    for output, result in zip(outputs, results, strict=True):
        np.copyto(output._host, result, casting)
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


class ndarray(NDArrayOperatorsMixin):
    #: CuPy's dispatch lets a foreign operand pass if it has this.
    __cupy_get_ndarray__ = None

    def __init__(self, host, owner, base=None):
        self._host, self._owner, self.base = host, owner, base
        self.shape, self.strides, self.dtype = host.shape, host.strides, host.dtype
        self.ndim, self.size = host.ndim, host.size
        self.itemsize, self.nbytes = host.itemsize, host.nbytes
        self.device = SimpleNamespace(id=owner.device.index)
        self.flags = Flags(host.flags.c_contiguous, host.flags.f_contiguous, base is None)

    def __array__(self, *_, **__):
        raise TypeError("a device array becomes NumPy's only by get()")

    def __reduce__(self):
        return asarray, (self.get(),)

    def __dlpack__(self, *, stream=None):
        if stream == 0 or not isinstance(stream, (int, type(None))):
            raise ValueError(f"DLPack has no stream {stream!r}")
        if stream != -1:
            _simulated(stream or _LEGACY).wait_stream(_simulated())

    def __array_ufunc__(self, ufunc, method, *inputs, **options):
        if ufunc is np.matmul and not options:
            return _computed(np.matmul, *inputs)
        return _dispatcher.__array_ufunc__(ufunc, method, *inputs, **options)

    def __array_function__(self, function, _types, args, kwargs):
        return _FUNCTIONS[function](*args, **kwargs) if function in _FUNCTIONS else NotImplemented

    def __cupy_override_elementwise_kernel__(self, kernel, *args, **options):
        run = _run_ufunc if isinstance(kernel, cupy.ufunc) else _run_kernel
        return run(kernel, *args, **options)

    def _view(self, host):
        return ndarray(host, self._owner, self if self.base is None else self.base)

    def __getitem__(self, key):
        key = key if isinstance(key, tuple) else (key,)
        return self._view(self._host[key if ... in key else (*key, ...)])  # never a scalar

    def __setitem__(self, key, value):
        place = self[key]
        if not isinstance(value, ndarray):
            value = np.asarray(value, self.dtype)
            if value.ndim:
                raise ValueError("a host array cannot be assigned to a device array")
            is_cleared = value == 0 and place.flags.c_contiguous
            value = self.dtype.type(0) if is_cleared else value[()]
        copyto(place, value, "unsafe")

    def __bool__(self):
        return bool(self.get())

    def get(self):
        with Device(self.device.id):
            _launch("copy to the host", [self])
            _simulated().synchronize()
        return self._host.copy()

    def view(self, dtype=None):
        view = self._view(self._host.view(self.dtype if dtype is None else dtype))
        if view._host.ctypes.data % view.itemsize:
            raise RuntimeError("a GPU would fault at this misaligned address")
        return view

    def reshape(self, *shape):
        host = self._host.reshape(*shape)
        is_view = np.may_share_memory(host, self._host)
        return self._view(host) if is_view else _new(host, "reshape", [self])

    def transpose(self, order):
        return self._view(self._host.transpose(order))

    def copy(self):
        return _computed(np.copy, self)

    def astype(self, dtype, *, copy=True):
        if not copy and dtype == self.dtype:
            return self
        return _new(self._host.astype(dtype), "astype", [self])

    def clip(self, a_min=None, a_max=None, out=None):
        assert out is None
        bounds = [None if bound is None else _values(bound) for bound in (a_min, a_max)]
        return _new(self._host.clip(*bounds), "clip", [self, a_min, a_max])

    def sum(self, axis=None, dtype=None, keepdims=False):
        return _computed(np.sum, self, axis=axis, dtype=dtype, keepdims=keepdims)

    def prod(self, axis=None, dtype=None, keepdims=False):
        return _computed(np.prod, self, axis=axis, dtype=dtype, keepdims=keepdims)

    def min(self, axis=None, keepdims=False):
        return _computed(np.min, self, axis=axis, keepdims=keepdims)

    def max(self, axis=None, keepdims=False):
        return _computed(np.max, self, axis=axis, keepdims=keepdims)

    def all(self, axis=None, keepdims=False):
        return _computed(np.all, self, axis=axis, keepdims=keepdims)

    def any(self, axis=None, keepdims=False):
        return _computed(np.any, self, axis=axis, keepdims=keepdims)
