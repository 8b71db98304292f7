import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxoff.runtime import Job, in_parallel, num_cores
from jaxoff.runtime.chunks import map_chunks
from jaxoff.runtime.devices import spread


def test_jobs_inherit_the_settings_and_keep_their_order(dtype):
    found = in_parallel(lambda i: jnp.asarray(float(i)), range(9))
    assert [(x.dtype, float(x)) for x in found] == [(dtype, i) for i in range(9)]


def test_jobs_that_fill_the_pool_can_use_it_themselves():
    everyone = threading.Barrier(num_cores(), timeout=60)

    def outer(i):
        everyone.wait()
        chunked = map_chunks(lambda x: x, 4, bytes_each=1, progress=False).sum()
        return sum(in_parallel(lambda j: i * j, range(4))) + Job(lambda: 1).result() + chunked

    assert in_parallel(outer, range(num_cores())) == [6 * i + 7 for i in range(num_cores())]


def test_a_job_raises_in_its_caller():
    with pytest.raises(ZeroDivisionError):
        in_parallel(lambda i: 1 / i, range(4))


def test_batches_of_the_wrong_length_are_refused():
    with pytest.raises(AssertionError, match="shape prefix"):
        map_chunks(lambda x: x[1:], 64, bytes_each=1, progress=False)
    with pytest.raises(AssertionError, match="shape prefix"):
        jax.jit(lambda x: spread(lambda _, a, b: a + b, (), x, x[1:], tile=2))(np.ones(8))
