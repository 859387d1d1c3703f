"""The package's CUDA paths on the emulated driver. torch cannot run on that, so its CUDA side is a double here."""

from conftest import PLUGIN_DIR, ROOT

EMULATED = [ROOT / "scripts/emulated-cuda"]
HELPERS = ":".join(str(ROOT / folder) for folder in ("python", "python/tests", "benches/cuda", "tests/gpu"))


def test_dlpack_objects(in_child):
    script = """
        basic = load("basic")
        x = basic.full(shape=[2, 300], value=7, device="cuda:1")
        y = basic.add_one(x)
        assert (type(y), y.device, y.__dlpack_device__()) == (opdock.Tensor, "cuda:1", (2, 1))
        assert basic.axpb(y, x, alpha=2, out=y) is y
        assert (np.from_dlpack(y, device="cpu") == 23).all()
        for other in (np.ones((2, 300), np.float32), basic.full(shape=[2, 300], device="cuda:0")):
            try:
                basic.axpb(x, other)
                raise SystemExit("two devices were accepted")
            except ValueError as error:
                assert error.argument == "z"
    """
    in_child(script, through=EMULATED)


def test_a_call_waits_before_it_lets_go_of_another_librarys_memory(in_child):
    script = """
        import ctypes
        basic, driver, context = load("basic"), ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
        x = basic.full(shape=[100], device="cuda")
        assert driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == driver.cuCtxSetCurrent(context) == 0

        class Foreign:
            __dlpack__, __dlpack_device__ = x.__dlpack__, x.__dlpack_device__

        y = basic.add_one(Foreign())
        assert driver.cuStreamQuery(None) == 0
        z = basic.add_one(x)
        assert driver.cuStreamQuery(None) != 0
    """
    in_child(script, through=EMULATED)


# Each torch tensor in `memory` stands for one on the device.
TORCH_DOUBLE = """
    import ctypes, torch
    del torch.Tensor.__dlpack_c_exchange_api__
    from opdock import _torch_tensors as bridge

    basic, driver = load("basic"), ctypes.CDLL("libcuda.so.1")
    context, stream, memory = ctypes.c_void_p(), ctypes.c_void_p(), {}

    def empty(shape, dtype, device):
        handle = torch.empty(0)
        memory[handle] = basic.full(shape=shape, value=7, dtype=dtype, device=device)
        assert driver.cuStreamSynchronize(None) == 0
        return handle

    assert driver.cuInit(0) == driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
    assert driver.cuCtxSetCurrent(context) == driver.cuStreamCreate(ctypes.byref(stream), 1) == 0
    allocate, find_stream = empty, lambda: stream.value
    bridge.empty, bridge.current_stream = lambda *spec: allocate(*spec), lambda index: find_stream()
    bridge.to_dlpack = lambda handle: memory[handle].__dlpack__(stream=-1)
"""


def test_torchs_stream_and_allocator_are_used(in_child):
    script = """
    for call, expected in [
        (lambda: basic.add_one(next(iter(memory))), 8),
        (lambda: basic.full(shape=[100], value=3, dtype=torch.float32, device="cuda"), 3),
    ]:
        empty([100], "f32", "cuda")
        y = call()
        assert y is list(memory)[-1]
        # The emulated driver runs a stream's work only when something waits for it.
        assert driver.cuStreamQuery(stream) != 0
        assert driver.cuStreamSynchronize(stream) == 0
        assert (np.from_dlpack(memory[y], device="cpu") == expected).all()
    """
    in_child(TORCH_DOUBLE + script, through=EMULATED)


def test_scratch_comes_from_torchs_allocator(in_child):
    script = """
    import pytest
    backward, asked = load("nn").rms_norm_backward, []
    # So many rows are summed in several bands, whose partial sums are the scratch.
    rows = 4096
    x, weight, rstd = empty([rows, 8], "f32", "cuda"), empty([8], "f32", "cuda"), empty([rows], "f32", "cuda")

    def allocate(shape, dtype, device):
        asked.append(dtype)
        return empty(shape, dtype, device)

    _, grad_weight = backward(x, x, weight, rstd)
    assert asked == ["f32", "f32", "u8"] and driver.cuStreamSynchronize(stream) == 0
    # Each row adds grad_y * x * rstd.
    assert (np.from_dlpack(memory[grad_weight], device="cpu") == rows * 7**3).all()

    def allocate(shape, dtype, device):
        if dtype == "u8":
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return empty(shape, dtype, device)

    with pytest.raises(torch.OutOfMemoryError, match="nn::rms_norm_backward.*CUDA out of memory"):
        backward(x, x, weight, rstd)
    """
    in_child(TORCH_DOUBLE + script, through=EMULATED)


def test_what_goes_wrong_in_torchs_allocator_reaches_the_caller(in_child):
    script = """
    import pickle, pytest
    x = empty([100], "f32", "cuda")

    def allocate(*spec):
        raise failure

    failure = torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 MiB.")
    with pytest.raises(torch.OutOfMemoryError, match="CUDA out of memory. Tried") as caught:
        basic.add_one(x)
    assert caught.value.__cause__ is failure
    for error in (caught.value, pickle.loads(pickle.dumps(caught.value))):
        assert all(isinstance(error, each) for each in (torch.OutOfMemoryError, opdock.Error, MemoryError))
        assert (error.kind, error.op, error.argument) == ("OutOfMemory", "basic::add_one", "y")

    failure = KeyboardInterrupt()
    with pytest.raises(KeyboardInterrupt):
        basic.add_one(x)
    """
    in_child(TORCH_DOUBLE + script, through=EMULATED)


def test_a_tensor_that_is_resized_while_torch_serves_the_call_is_refused(in_child):
    script = """
    import pytest
    x = empty([100], "f32", "cuda")

    def after_a_resize(function):
        return lambda *args: x.untyped_storage().resize_(x.untyped_storage().nbytes() + 64) and function(*args)

    for allocate, find_stream in [(after_a_resize(empty), find_stream), (empty, after_a_resize(find_stream))]:
        with pytest.raises(ValueError, match="input `x`: its storage was resized"):
            basic.add_one(x)
    # No kernel has written the output that torch allocated.
    assert driver.cuStreamSynchronize(stream) == 0 and len(memory) == 2
    assert (np.from_dlpack(list(memory.values())[1], device="cpu") == 7).all()
    """
    in_child(TORCH_DOUBLE + script, through=EMULATED)


def test_mutated_inputs_and_inputs_on_the_cpu(in_child):
    script = """
        import pytest, torch
        basic, inference = load("basic"), load("inference")
        target, x = (basic.full(shape=[5], value=value, device="cuda") for value in (1, 2))
        assert inference.assign(target, x) is None
        assert np.from_dlpack(target, device="cpu").tolist() == [2] * 5

        for values in (np.arange(6, dtype=np.int32)[::2], torch.arange(6, dtype=torch.int32)[::2]):
            y = inference.upload(x, values)
            assert (type(y), y.device) == (opdock.Tensor, "cuda:0")
            assert np.from_dlpack(y, device="cpu").tolist() == [0, 2, 4]
        with pytest.raises(ValueError, match="input `values`"):
            inference.upload(x, y)
    """
    in_child(script, through=EMULATED)


def test_an_input_on_the_cpu_beside_torchs_cuda_tensors(in_child):
    script = """
    y = load("inference").upload(empty([1], "f32", "cuda"), np.int32([4, 5]))
    assert driver.cuStreamSynchronize(stream) == 0
    assert np.from_dlpack(memory[y], device="cpu").tolist() == [4, 5]
    """
    in_child(TORCH_DOUBLE + script, through=EMULATED)


def test_the_llm_ops_on_another_librarys_slices(in_child):
    script = """
        import llm_kernels, torch
        from cuda_arrays import Mirror, download
        from test_llm import TOLERANCES, check, llm

        def call_on_the_device(case):
            mirror = Mirror()
            result = case.op_of(llm)(*map(mirror.lend, case.inputs))
            mirror.copy_back()
            return None if result is None else download(result)

        torch.manual_seed(0)
        for dtype, tolerance in TOLERANCES.items():
            for case in llm_kernels.cases(3, 2, 32, dtype, "cpu"):
                check(case, lambda: call_on_the_device(case), tolerance)
                print(case.formula.__name__)
    """
    through = ["env", f"PYTHONPATH={HELPERS}", f"OPDOCK_PLUGIN_DIR={PLUGIN_DIR}", *EMULATED]
    assert len(in_child(script, through=through).split()) == 15


def test_another_librarys_strided_arrays_are_mutated(in_child):
    script = """
        import pytest, torch
        from cuda_arrays import Mirror
        basic, inference, mirror = load("basic"), load("inference"), Mirror()

        numbers = torch.arange(6.0)
        inference.assign(mirror.lend(numbers[::2]), basic.full(shape=[3], value=8, device="cuda"))
        with pytest.raises(ValueError, match=r"`target`.*overlaps"):
            inference.assign(mirror.lend(numbers[1:]), mirror.lend(numbers[:-1]))
        mirror.copy_back()
        assert numbers.tolist() == [8, 1, 8, 3, 8, 5]

        bytes_, cache = torch.arange(6, dtype=torch.uint8), torch.zeros(3, 2, dtype=torch.uint8)
        inference.assign(*(mirror.lend(x.view(torch.float8_e4m3fn)) for x in (cache.T, bytes_.view(2, 3))))
        mirror.copy_back()
        assert cache.tolist() == [[0, 3], [1, 4], [2, 5]]
    """
    in_child(script, through=["env", f"PYTHONPATH={HELPERS}", *EMULATED])


def test_without_a_driver_asking_for_cuda_is_an_error(in_child):
    script = """
        import os
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        try:
            load("basic").full(shape=[1], device="cuda")
        except opdock.Error as error:
            print(error.kind)
    """
    assert in_child(script).strip() in ("NoDriver", "NoDevice")


def test_the_emulator_can_be_asked_for_with_no_driver(in_child):
    script = """
        import ml_dtypes, pytest
        assert not opdock.cuda.is_emulated()
        opdock.cuda.emulate()
        opdock.cuda.emulate()
        x = np.arange(64, dtype=np.float32).reshape(8, 8).T
        y = load("basic").add_one(opdock.cuda.to_device(x, "cuda:1"))
        assert opdock.cuda.is_emulated() and y.device == "cuda:1" and "emulated" in repr(y)
        assert opdock.cuda.take_traffic() == [opdock.cuda.Traffic("add_one_f32", 8, 8, 8, 8, 0)]
        assert opdock.cuda.take_traffic() == []
        assert (np.from_dlpack(y, device="cpu") == x + 1).all()
        assert opdock.cuda.to_device(x.astype(ml_dtypes.bfloat16)).dtype == "bf16"
        for wrong in ([x, "tpu"], [[1, 2]], [opdock.Quantized(x.astype(np.int8), 1.0, 0)]):
            with pytest.raises(opdock.Error):
                opdock.cuda.to_device(*wrong)
    """
    in_child(script)
