"""With little address space left, a call is refused, the process lives on, and nothing stays held."""

import pytest

SCRIPT = """
import resource, scipy.sparse

def address_space():
    with open("/proc/self/statm") as statm:
        return int(statm.read().split()[0]) * resource.getpagesize()

# One thread, since the stack and the heap of another would count as held.
opdock.set_num_threads(1)
basic, nn, sparse, vision = map(load, ["basic", "nn", "sparse", "vision"])
x = np.zeros(0, np.float32)
{setup}
before = address_space()
resource.setrlimit(resource.RLIMIT_AS, (before + ({mebibytes} << 20), resource.RLIM_INFINITY))
try:
    {call}
except opdock.Error as error:
    print(error.kind, error)
assert address_space() - before < 8 << 20, "memory stays held"
"""

BOXES = "boxes, scores = np.zeros(({0}, 4), np.float32), np.zeros({0}, np.float32)"
# Entries that are all at one position, so that one bucket of the sort has them all.
CROWDED = "at = np.zeros(1 << 20, np.int64); a = scipy.sparse.coo_array((np.ones(1 << 20), (at, at)), (2, 2))"
HALVES = "index = np.zeros(1 << 22, np.int32); y, src = np.zeros(1, np.float16), np.zeros(1 << 22, np.float16)"

CASES = {
    "nms of many boxes": (BOXES.format(20_000_000), "vision.nms(boxes, scores)", 100, "OutOfMemory"),
    "nms with no room for a sort buffer": (BOXES.format(2_000_000), "vision.nms(boxes, scores)", 20, "OutOfMemory"),
    "sparse entries": (CROWDED, "sparse.to_csr(a)", 16, "OutOfMemory"),
    "the buffer that sorts them": (CROWDED, "sparse.to_csr(a)", 30, "OutOfMemory"),
    "scratch for columns, after other scratch and an output": (
        "y = np.zeros((2, 1 << 22), np.float32)",
        "nn.softmax(y, axis=0)",
        56,
        "OutOfMemory",
    ),
    "index_add in f16": (HALVES, "basic.index_add(y, index, src)", 16, "OutOfMemory"),
    "too long a list": ("sizes = [0] * 10**7", "basic.split(x, sizes=sizes)", 100, "Limit"),
    "too long a list, with room for it": ("sizes = [0] * 10**7", "basic.split(x, sizes=sizes)", 4000, "Limit"),
    "too long a range": ("", "basic.split(x, sizes=range(10**12))", 100, "Limit"),
    "too long an array": ("sizes = np.zeros(10**8, np.int8)", "basic.split(x, sizes=sizes)", 100, "Limit"),
    "a long list that a call refuses": ("sizes = [0] * 10**6", "basic.split(x, sizes=sizes)", 4000, "Limit"),
    "too long a text": ("text = 'x' * 10**8", "basic.full(shape=[1], device=text)", 50, "OutOfMemory"),
}
# The list is copied by the Python package, the host, the plugin and its hook in turn.
CASES |= {
    f"a long list in {room} MiB": ("shape = [1] * 2**20", "basic.full(shape=shape)", room, "OutOfMemory")
    for room in (16, 40, 52, 64)
}


@pytest.mark.parametrize(("setup", "call", "mebibytes", "kind"), CASES.values(), ids=CASES)
def test_a_call_is_refused_and_holds_nothing(in_child, monkeypatch, setup, call, mebibytes, kind):
    # Otherwise glibc learns to keep large blocks that were freed.
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", str(128 << 10))
    printed = in_child(SCRIPT.format(setup=setup, call=call, mebibytes=mebibytes))
    assert printed.startswith(f"{kind} "), printed
