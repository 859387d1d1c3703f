"""Ops under JAX's transformations, against the same formulas in `jax.numpy`."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import grad, jit, vmap

import opdock
from conftest import PLUGIN_DIR, library, needs_jax

pytestmark = needs_jax


def _functions(name):
    return pytest.fixture(lambda: opdock.jax.functions(opdock.load(library(name))), scope="module", name=f"j{name}")


jnn, jbasic, jllm, jinference, jformulas = map(_functions, ["nn", "basic", "llm", "inference", "formulas"])


def randn(*shape):
    return jnp.asarray(np.random.default_rng(shape).standard_normal(shape, np.float32))


def assert_close(actual, expected):
    def compare(a, b):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        np.testing.assert_allclose(a, b, rtol=2e-4, atol=2e-4)

    jax.tree.map(compare, actual, expected)


def rms_norm(x, weight=1.0, eps=1e-5):
    return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + eps) * weight


def total(function):
    return lambda *inputs: jnp.sin(function(*inputs)).sum()


def scanned(function):
    return lambda x, weight: jax.lax.scan(lambda x, _: (function(x, weight), None), x, length=3)[0]


both = partial(grad, argnums=(0, 1))
by_rows = partial(vmap, in_axes=(0, None))
TRANSFORMATIONS = {
    "none": lambda f: f,
    "jit": jit,
    "grad": lambda f: both(total(f)),
    "grad of the weight alone": lambda f: grad(total(f), 1),
    "grad of jit of vmap": lambda f: both(jit(total(by_rows(f)))),
    "jit of vmap of grad": lambda f: jit(by_rows(both(total(f)))),
    "vmap of vmap": lambda f: vmap(by_rows(f), (1, None), 2),
    "vmap of the weight": lambda f: lambda x, weight: vmap(f, (None, 0))(x, jnp.stack([weight, -weight])),
    "grad of scan of vmap": lambda f: both(total(scanned(by_rows(f)))),
    "grad of checkpoint": lambda f: both(jax.checkpoint(total(f))),
    "checkpoint of grad": lambda f: jax.checkpoint(both(total(f))),
    "scan of grad": lambda f: scanned(grad(total(f))),
    "vmap of jit of grad of vmap": lambda f: by_rows(jit(both(total(by_rows(f))))),
    "grad of vmap of grad": lambda f: both(total(by_rows(grad(total(f))))),
    "jacrev": lambda f: jax.jacrev(f, (0, 1)),
}


@pytest.mark.parametrize("transform", TRANSFORMATIONS.values(), ids=TRANSFORMATIONS)
def test_transformations_compose(jnn, transform):
    inputs = randn(3, 2, 8), randn(8)
    assert_close(
        transform(partial(jnn.rms_norm, eps=0.5))(*inputs), jit(transform(partial(rms_norm, eps=0.5)))(*inputs)
    )


def test_one_jitted_function_is_differentiated_in_several_ways(jnn):
    ours, inputs = jit(total(partial(jnn.rms_norm, eps=0.25))), (randn(2, 8), randn(8))
    for argnums in (0, 1, (0, 1), 1, 0):
        expected = grad(total(partial(rms_norm, eps=0.25)), argnums)(*inputs)
        assert_close(grad(jax.checkpoint(ours), argnums)(*inputs), expected)


def test_forward_mode_is_refused(jnn):
    with pytest.raises(TypeError, match="forward-mode"):
        jax.jacfwd(jnn.rms_norm)(randn(8))


def test_a_call_is_one_custom_call_with_no_callback(jnn):
    text = jit(jnn.rms_norm).lower(randn(2, 8)).as_text()
    assert (text.count("custom_call"), text.count("custom_call @opdock(")) == (1, 1)


def test_lists_optional_inputs_and_params(jnn, jbasic):
    x = randn(2, 5)
    assert_close(grad(total(jnn.rms_norm))(x), grad(total(rms_norm))(x))
    assert_close(jbasic.split(x, sizes=[2, 0, 3], axis=1), [x[:, :2], x[:, :0], x[:, 2:]])
    assert_close(jit(lambda a, b: jbasic.concat((a, b, a), axis=-1))(x, -x), jnp.hstack([x, -x, x]))
    assert_close(jbasic.full(shape=[2], value=-np.inf, dtype=jnp.float16), jnp.full(2, -np.inf, jnp.float16))
    assert_close(jbasic["add_one", 1](np.arange(3, dtype=np.int32)), jnp.arange(1, 4))


@pytest.mark.parametrize("dtype", [jnp.bool, jnp.uint16, jnp.bfloat16, jnp.float8_e4m3fn, jnp.complex64])
def test_dtypes(jbasic, dtype):
    x = np.arange(3).astype(dtype)
    joined = jbasic.concat([x, x])
    assert (joined.dtype, np.asarray(joined).tobytes()) == (dtype, 2 * x.tobytes())


def test_a_batch_of_any_op_is_right(jnn, jbasic):
    x, b = randn(3, 4, 5), randn(5, 2)
    for ours, theirs, inputs, axes in [
        (partial(jnn.softmax, axis=0), partial(jax.nn.softmax, axis=0), [x], 2),
        (jbasic.matmul_scale, jnp.matmul, [x, b], (0, None)),
        (jbasic.matmul_scale, jnp.matmul, [x[0], randn(3, 5, 2)], (None, 0)),
        (jbasic.matmul_scale, jnp.matmul, [x, randn(3, 5, 2)], 0),
        (lambda a, b: jbasic.concat([a, b]), lambda a, b: jnp.concatenate([a, b]), [x, x[0]], (0, None)),
        (partial(jbasic.split, sizes=[1, 3]), lambda x: [x[:1], x[1:]], [x], 0),
        (jnn.rms_norm, rms_norm, [x[:0]], 0),
    ]:
        assert_close(jit(vmap(ours, axes))(*inputs), jit(vmap(theirs, axes))(*inputs))


def test_a_batch_along_an_independent_axis_needs_no_loop(jnn, jbasic):
    def loops(function, axes, *inputs):
        return "stablehlo.while" in jit(vmap(function, axes)).lower(*inputs).as_text()

    x = randn(3, 4, 5)
    assert not loops(jnn.rms_norm, (0, None), x, x[0, 0])
    assert not loops(partial(jnn.softmax, axis=0), 0, x)
    assert not loops(jbasic.matmul_scale, (0, None), x, x[0].T)
    assert loops(jnn.rms_norm, 0, x, x[:, 0])


@pytest.mark.parametrize(
    ("axes", "shapes"),
    [(0, [(3, 4, 1), (3, 5), (3,)]), ((0, None, None), [(3, 5), (4, 1), ()]), ((None, None, 0), [(), (), (3,)])],
)
def test_a_batch_of_an_op_that_broadcasts_needs_no_loop(jformulas, axes, shapes):
    def with_gradients(lerp):
        return jit(vmap(jax.value_and_grad(total(lerp), (0, 1, 2)), axes))

    inputs = [randn(*shape) + shift for shift, shape in enumerate(shapes)]
    ours = with_gradients(jformulas.lerp)
    assert_close(ours(*inputs), with_gradients(lambda a, b, t: a + t * (b - a))(*inputs))
    assert "stablehlo.while" not in ours.lower(*inputs).as_text()


def test_second_derivatives(jnn):
    def curvature(function):
        return jit(both(lambda x, weight: sum(jnp.cos(each).sum() for each in both(total(function))(x, weight))))

    inputs = randn(3, 8), randn(8)
    assert_close(curvature(jnn.rms_norm)(*inputs), curvature(rms_norm)(*inputs))


def test_gradients_of_a_list_and_of_several_outputs(refused):
    cases = opdock.jax.functions(opdock.load(library("python_cases")))
    with jax.enable_x64():
        x, shift = jnp.arange(3.0), jnp.float64(1)
        of_second = grad(lambda xs: cases.scale_all(xs, factor=5.0)[1].sum())([x, x])
        assert_close(of_second, [jnp.zeros(3), jnp.full(3, 5.0)])
        assert_close(grad(lambda x: cases.moments(x, shift)[1].sum())(x), 2 * (x + shift))
        with refused(opdock.Error, "third", "does not take its gradient"):
            grad(lambda x: cases.moments(x, shift)[2].sum())(x)


def test_mutated_inputs_are_returned_after_the_outputs(jinference):
    state, x = randn(4), randn(2, 4)
    assert_close(jinference.exchange(state, x[0]), (randn(4), x[0]))
    assert_close(state, randn(4))
    assert_close(jinference.count(state), (state, None))
    assert_close(jinference.descend([state, x], [state, -x], rate=2.0), [-state, 3 * x])
    assert_close(jit(lambda x: jinference.accumulate(y := x + 1, y))(state), 2 * (state + 1))
    assert_close(vmap(jinference.accumulate, (None, 0))(state, x), state + x)


def test_a_donated_cache_is_written_where_it_lies(jllm):
    @partial(jit, donate_argnums=(0, 1))
    def decode(keys, values, tokens):
        def step(caches, at):
            return jllm.write_cache(*caches, tokens[at, None], -tokens[at, None], at[None]), None

        return jax.lax.scan(step, (keys, values), jnp.arange(3))[0]

    with jax.enable_x64():
        caches, tokens = [jnp.zeros((256, 16, 2, 8), jnp.float32) for _ in range(2)], randn(3, 2, 8)
        addresses = [cache.unsafe_buffer_pointer() for cache in caches]
        assert decode.lower(*caches, tokens).compile().memory_analysis().temp_size_in_bytes < caches[0].nbytes / 8
        keys, values = decode(*caches, tokens)
    assert [keys.unsafe_buffer_pointer(), values.unsafe_buffer_pointer()] == addresses
    assert_close([keys[0, :3], values[0, :3], keys[0, 3:]], [tokens, -tokens, jnp.zeros((13, 2, 8))])


def test_wrong_calls_are_refused_while_tracing(jnn, jbasic, jinference, vision, sparse, refused):
    x = randn(2, 4)
    with refused(ValueError, "weight"):
        jit(jnn.rms_norm).trace(x, randn(5))
    with refused(ValueError, "eps"):
        jnn.rms_norm(x, eps=-1.0)
    with refused(opdock.Error, "keep", "its size depends on the data"):
        opdock.jax.functions(vision).nms(x, x[:, 0], iou_threshold=0.5)
    with pytest.raises(opdock.Error, match="it is sparse"):
        opdock.jax.functions(sparse).to_csr(x)
    with refused(opdock.Error, "y", "jax_enable_x64"):
        jbasic.full(shape=[1], dtype="f64")
    with refused(opdock.Error, "x", "no backward op"):
        grad(total(jinference.double))(x)
    assert_close(grad(lambda x: (x * jinference.double(jax.lax.stop_gradient(x))).sum())(x), 2 * x)


def test_a_kernels_error_is_an_exception_with_its_message(jinference):
    for then in ("error", "panic"):
        with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=r"inference::spoil.*gave up after writing"):
            jinference.spoil(randn(2), then=then).block_until_ready()
    assert_close(jinference.double(randn(2)), 2 * randn(2))


def test_an_isolated_build_stays_isolated_beside_another(jinference):
    isolated = opdock.jax.functions(opdock.load(library("inference"), isolate=True))
    opdock.jax.functions(opdock.load(library("inference")))
    with opdock.load(library("inference"), isolate=True) as closed:
        opdock.jax.functions(closed)
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="inference::spoil"):
        isolated.spoil(randn(2), then="abort").block_until_ready()
    assert_close(isolated.accumulate(randn(2), randn(2)), 2 * randn(2))


def test_shard_map_and_export(in_child):
    script = """
        import jax, jax.numpy as jnp, pathlib
        from jax.sharding import PartitionSpec as P
        jax.config.update("jax_num_cpu_devices", 2)
        jnn = opdock.jax.functions(load("nn"))
        x, weight = np.random.default_rng(0).standard_normal((4, 3, 8), np.float32), np.arange(8, dtype=np.float32)

        def gradients(norm):
            return jax.jit(jax.value_and_grad(lambda x, weight: jnp.sin(norm(x, weight)).sum(), (0, 1)))

        reference = gradients(lambda x, weight: x / jnp.sqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-5) * weight)
        expected, batched = jax.tree.leaves(reference(x, weight)), jax.vmap(jnn.rms_norm, (0, None))
        mesh = jax.sharding.Mesh(np.array(jax.devices()), ["rows"])
        sharded = jax.shard_map(batched, mesh=mesh, in_specs=(P("rows"), P()), out_specs=P("rows"))
        for actual, wanted in zip(jax.tree.leaves(gradients(sharded)(x, weight)), expected, strict=True):
            np.testing.assert_allclose(actual, wanted, rtol=1e-3, atol=1e-3)

        # With no `jit` around it, and then with explicit axes and no `shard_map`.
        direct, specs = jax.grad(lambda *inputs: jnp.sin(batched(*inputs)).sum(), (0, 1)), (P("rows"), P())
        with jax.set_mesh(jax.make_mesh((2,), ("rows",))):
            for function in (jax.shard_map(direct, in_specs=specs, out_specs=specs), direct):
                for actual, wanted in zip(function(*jax.device_put((x, weight), specs)), expected[1:], strict=True):
                    np.testing.assert_allclose(actual, wanted, rtol=1e-3, atol=1e-3)

        any_batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 3, 8"), jnp.float32)
        allowed = [jax.export.DisabledSafetyCheck.custom_call(opdock.jax.TARGET)]
        exported = jax.export.export(gradients(batched), disabled_checks=allowed)(any_batch, weight)
        pathlib.Path("program").write_bytes(exported.serialize())
        np.savez("case", x, weight, *expected)
    """
    in_child(script)
    in_another_process = """
        import jax, pathlib
        x, weight, *expected = np.load("case.npz").values()
        results = jax.export.deserialize(bytearray(pathlib.Path("program").read_bytes())).call(x, weight)
        for actual, wanted in zip(jax.tree.leaves(results), expected, strict=True):
            np.testing.assert_allclose(actual, wanted, rtol=1e-3, atol=1e-3)
    """
    from_python = """
        opdock.jax.functions(load("nn"))
    """
    from_c = f"""
        import ctypes, jax
        c, host, plugin = ctypes.CDLL("{PLUGIN_DIR}/libopdock_c.so"), ctypes.c_void_p(), ctypes.c_void_p()
        assert c.opdock_host_new(ctypes.byref(host)) == 0
        assert c.opdock_load(host, b"{PLUGIN_DIR}/libnn.so", None, ctypes.byref(plugin)) == 0
        assert c.opdock_xla_offer(plugin) == 0
        c.opdock_xla_cpu_handler.restype = ctypes.c_void_p
        jax.ffi.register_ffi_target("opdock", jax.ffi.pycapsule(c.opdock_xla_cpu_handler()))
    """
    in_child(from_python + in_another_process)
    in_child(from_c + in_another_process)


def test_a_jax_that_is_too_old_is_refused(in_child):
    in_child("""
        import jax, pytest
        jax.__version__, jax.__version_info__ = "0.6.2", (0, 6, 2)
        with pytest.raises(opdock.Error, match=r"needs JAX 0.10 or later, .* this is JAX 0.6.2"):
            opdock.jax.functions(load("nn"))
    """)
