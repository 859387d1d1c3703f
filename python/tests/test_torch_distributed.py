"""DTensor and FSDP2 on two processes, which meet through a file and talk over the loopback interface."""

SCRIPT = """
    import copy, os, pytest, torch
    import torch.distributed as distributed
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, init_device_mesh
    from torch.distributed.tensor.debug import CommDebugMode
    from torch.testing import assert_close

    F, ops = torch.nn.functional, torch.ops
    for name in ("nn", "basic", "llm", "formulas", "python_cases"):
        opdock.torch.register(load(name))
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    child = os.fork()
    rank = int(child == 0)
    distributed.init_process_group("gloo", init_method=f"file://{os.getcwd()}/store", rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", [2])
    torch.manual_seed(0)
    R = Replicate()

    def check(ours, reference, shapes, placements, expected, messages=0, differentiable=True):
        plain = [torch.randn(shape).requires_grad_(differentiable) for shape in shapes]
        spread = [distribute_tensor(x.detach(), mesh, [each]) for x, each in zip(plain, placements)]
        with CommDebugMode() as traffic:
            y = ours(*(x.requires_grad_(differentiable) for x in spread))
        assert (y.placements, traffic.get_total_counts()) == ((expected,), messages)
        assert_close(y.full_tensor(), reference(*plain))
        if differentiable:
            y.full_tensor().square().sum().backward()
            reference(*plain).square().sum().backward()
            assert_close([x.grad.full_tensor() for x in spread], [x.grad for x in plain], atol=1e-4, rtol=1e-4)

    def norm(x, weight):
        return F.rms_norm(x, weight.shape, weight, 1e-5)

    def swiglu(gate, up):
        return F.silu(gate) * up

    # Five rows make uneven shards.
    check(ops.nn.rms_norm, norm, [(5, 8), (8,)], [Shard(0), R], Shard(0))
    check(ops.nn.rms_norm, norm, [(2, 4, 8), (8,)], [Shard(1), Shard(0)], Shard(1), messages=1)
    check(ops.nn.rms_norm, norm, [(5, 8), (8,)], [Shard(1), R], R, messages=1)
    check(ops.nn.swiglu, swiglu, [(3, 8), (3, 8)], [Shard(1), R], Shard(1))
    check(ops.nn.swiglu, swiglu, [(3, 8), (3, 8)], [R, R], R)
    check(lambda x: ops.nn.softmax(x, 0), lambda x: x.softmax(0), [(4, 6)], [Shard(1)], Shard(1))
    check(lambda x: ops.nn.softmax(x, 0), lambda x: x.softmax(0), [(4, 6)], [Shard(0)], R, messages=1)
    check(ops.basic.matmul_scale, torch.mm, [(3, 4), (4, 5)], [Shard(1), Shard(0)], Partial())
    check(ops.basic.matmul_scale, torch.mm, [(3, 4), (4, 6)], [R, Shard(1)], Shard(1))
    joined = lambda a, b: ops.basic.concat([a, b]), lambda a, b: torch.cat([a, b])
    check(*joined, [(2, 4), (3, 4)], [Shard(1), Shard(1)], Shard(1), differentiable=False)
    # Formulas declare nothing either, but their axes are derived.
    layer_norm = ops.formulas.layer_norm, lambda x, weight, bias: F.layer_norm(x, weight.shape, weight, bias)
    check(*layer_norm, [(5, 8), (8,), (8,)], [Shard(0), R, R], Shard(0))
    check(ops.formulas.softmax, lambda x: x.softmax(-1), [(4, 6)], [Shard(1)], R, messages=1)
    check(ops.formulas.lerp, torch.lerp, [(3, 8), (8,), (1, 8)], [Shard(0), R, R], Shard(0))
    check(ops.formulas.lerp, torch.lerp, [(3, 1), (8,), ()], [R, Shard(0), R], Shard(1))
    # It declares nothing.
    windows = lambda x: ops.python_cases.windows(x, 3), lambda x: x.unfold(0, 3, 2)
    check(*windows, [(9,)], [Shard(0)], R, messages=1, differentiable=False)
    compiled = torch.compile(lambda x, weight: ops.nn.rms_norm(x, weight), backend="aot_eager", fullgraph=True)
    x, weight = torch.randn(4, 8), torch.randn(8)
    y = compiled(distribute_tensor(x, mesh, [Shard(0)]), distribute_tensor(weight, mesh, [R]))
    assert y.placements == (Shard(0),)
    assert_close(y.full_tensor(), norm(x, weight))

    # A partial sum is reduced first.
    partial = DTensor.from_local(x, mesh, [Partial()])
    assert_close(ops.basic.add_one(partial).full_tensor(), 2 * x + 1)
    with pytest.raises(TypeError, match="input `weight`: it is a plain tensor"):
        ops.nn.rms_norm(partial, weight)

    with pytest.raises(ValueError, match="input `up`: expected size 3 on its sharded axis 0, got 4"):
        ops.nn.swiglu(*(distribute_tensor(torch.ones(count, 8), mesh, [Shard(0)]) for count in (3, 4)))

    rows, residual = (distribute_tensor(x.clone(), mesh, [Shard(0)]) for _ in range(2))
    gain = distribute_tensor(weight, mesh, [R])
    ops.llm.add_rms_norm(rows, residual, gain)
    assert_close([rows.full_tensor(), residual.full_tensor()], [norm(2 * x, weight), 2 * x])
    with pytest.raises(ValueError, match="the op writes into it"):
        ops.llm.add_rms_norm(rows, distribute_tensor(x, mesh, [Shard(1)]), gain)

    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.randn(8))
            self.gate, self.up = torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)
            self.norm, self.swiglu = norm, swiglu

        def forward(self, x):
            x = self.norm(x, self.weight)
            return self.swiglu(self.gate(x), self.up(x))

    def train(model, share):
        optimizer = torch.optim.SGD(model.parameters(), 0.3)
        for x, target in torch.randn(3, 2, 16, 8, generator=torch.Generator().manual_seed(1))[:, :, share]:
            optimizer.zero_grad()
            (model(x) - target).square().mean().backward()
            optimizer.step()
        return list(model.parameters())

    alone = torch.nn.Sequential(Block(), Block())
    sharded, direct = copy.deepcopy(alone), load("nn")
    sharded[0].norm, sharded[0].swiglu = ops.nn.rms_norm, ops.nn.swiglu
    sharded[1].norm, sharded[1].swiglu = direct.rms_norm, direct.swiglu
    for module in (*sharded, sharded):
        fully_shard(module, mesh=mesh)
    together = [each.full_tensor() for each in train(sharded, slice(rank, None, 2))]
    assert_close(together, train(alone, slice(None)))

    distributed.destroy_process_group()
    assert child == 0 or os.waitpid(child, 0)[1] == 0
"""


def test_dtensor_keeps_its_shards_and_fsdp_trains(in_child):
    in_child(SCRIPT)
