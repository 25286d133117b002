"""The real CuPy, with no device: its kernels find distributed arrays, and can be sent to actors."""

import pickle

import numpy as np
import pytest

from tensorwire.arrays import apply, distributed_array
from tensorwire.arrays.kernels import CupyKernel, _built

cupy = pytest.importorskip("cupy")

VALUES = np.arange(1.0, 9.0)


def spread(actors):
    return distributed_array(VALUES, {actors[0]: slice(0, 5), actors[1]: slice(3, None)})


def test_cupys_ufuncs_run_as_numpys(actors):
    x = spread(actors)
    np.testing.assert_array_equal(cupy.sqrt(x).get(), np.sqrt(VALUES))
    np.testing.assert_array_equal(cupy.true_divide(2, x).get(), 2 / VALUES)
    np.testing.assert_array_equal(cupy.divmod(x, 3)[1].get(), VALUES % 3)
    assert cupy.add(x, 1, dtype=np.float32).dtype == np.float32
    assert cupy.add(x, x, x) is x and cupy.negative(x, out=x) is x
    np.testing.assert_array_equal(x.get(), -2 * VALUES)


def test_each_of_cupys_ufuncs_is_named_after_numpys():
    ufuncs = {name: one for name, one in vars(cupy).items() if isinstance(one, cupy.ufunc)}
    assert len(ufuncs) > 80
    same = {"degrees": "rad2deg", "radians": "deg2rad"}
    for name, ufunc in ufuncs.items():
        assert getattr(np, ufunc.name.removeprefix("cupy_")) is getattr(np, same.get(name, name))


def test_a_kernel_is_rebuilt_equal_after_pickling():
    kernel = cupy.ElementwiseKernel(
        "T x, float32 y, bool keep, complex64 c",
        "T z, int16 n",
        "z = keep ? twice(x) : y; n = c.real()",
        "mixed",
        reduce_dims=False,
        preamble="template <class T> __device__ T twice(T x) { return x + x; }",
        options=("--use_fast_math",),
        loop_prep="int unused = 0",
    )
    sent = pickle.loads(pickle.dumps(CupyKernel.of(kernel)))
    assert sent == CupyKernel.of(kernel) and _built(sent) is _built(CupyKernel.of(kernel))
    for name in ("params", "nin", "operation", "name", "reduce_dims", "preamble", "kwargs"):
        assert getattr(_built(sent), name) == getattr(kernel, name)


def test_a_kernel_on_cpus_is_refused_and_changes_nothing(actors):
    x, kernel = spread(actors), cupy.ElementwiseKernel("T x", "T z", "z = x + 1", "increment")
    for call in (lambda: kernel(x), lambda: kernel(x, x), lambda: apply(kernel, x, dtype=float)):
        with pytest.raises(TypeError, match=r"increment is an ElementwiseKernel.*not a GPU"):
            call()
    np.testing.assert_array_equal(x.get(), VALUES)


def test_a_raw_parameter_is_refused(actors):
    x = spread(actors)
    with pytest.raises(TypeError, match="flip has a raw parameter"):
        cupy.ElementwiseKernel("T x, raw T y", "T z", "z = y[7 - i]", "flip")(x, x)


def test_a_ufunc_that_numpy_lacks_is_named(actors):
    from cupyx.scipy.special import erf

    with pytest.raises(TypeError, match="erf is not supported"):
        erf(spread(actors))
