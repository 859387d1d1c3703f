"""The list of faults, and how to look for one."""

import json
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

from . import references

FOLDER = Path(__file__).parent


@dataclass(frozen=True)
class Fault:
    source: str
    """The C file that has it."""
    name: str
    """It starts with its op's name."""
    kind: str
    needs_reference: bool = False
    """Its wrong answer is the same however the call is made, so only `opdock.testing.check` can tell."""

    @property
    def op(self):
        return self.name.split("_")[0]


FAULTS = [
    Fault("first", "attention_head_modulo", "head mapping", needs_reference=True),
    Fault("first", "attention_reads_whole_last_block", "tail", needs_reference=True),
    Fault("first", "attention_scratch_for_256_tokens", "bounds"),
    Fault("first", "attention_skips_empty_sequence", "unwritten"),
    Fault("first", "attention_takes_block_past_end", "bounds"),
    Fault("first", "attention_total_of_last_sequence", "stale state"),
    Fault("first", "attention_values_by_key_strides", "stride"),
    Fault("first", "histogram_adds_without_atomics", "race"),
    Fault("first", "histogram_drops_remainder", "tail"),
    Fault("first", "matmul_drops_tail_of_k", "tail", needs_reference=True),
    Fault("first", "matmul_panel_not_padded", "stale state"),
    Fault("first", "matmul_skips_corner_tile", "unwritten"),
    Fault("first", "matmul_tasks_share_panel", "race"),
    Fault("first", "norm_gradient_drops_tail", "gradient"),
    Fault("first", "norm_offset_in_16_bits", "overflow"),
    Fault("first", "norm_scales_input_in_place", "bounds"),
    Fault("first", "norm_weight_gradient_of_64_rows", "gradient"),
    Fault("first", "segments_skips_empty_one", "unwritten"),
    Fault("first", "segments_sum_in_bf16", "overflow"),
    Fault("first", "softmax_keeps_the_maximum", "overflow"),
    Fault("first", "softmax_loads_whole_vectors", "tail"),
    Fault("first", "store_follows_padding", "bounds"),
    Fault("first", "store_slot_in_16_bits", "overflow"),
    Fault("first", "store_writes_whole_vectors", "tail"),
    Fault("later", "conv_gradient_stops_at_chunk", "gradient"),
    Fault("later", "conv_reads_previous_channel", "bounds"),
    Fault("later", "dot_pairs_saturate", "overflow", needs_reference=True),
    Fault("later", "entropy_gradient_of_ignored_rows", "gradient"),
    Fault("later", "experts_clears_512_columns", "unwritten"),
    Fault("later", "experts_id_in_8_bits", "overflow"),
    Fault("later", "experts_tasks_share_a_row", "race"),
    Fault("later", "rotary_heads_lie_together", "stride"),
    Fault("later", "rotary_pairs_across_whole_head", "head mapping", needs_reference=True),
    Fault("later", "scan_carries_one_chunk", "stale state"),
    Fault("later", "unpack_scales_padded_to_four", "stride"),
    Fault("later", "variance_by_squares", "rounding"),
]


def build(source, folder):
    library = Path(folder) / f"lib{source}.so"
    flags = ["-O2", "-shared", "-fPIC", "-Wall", "-Werror", "-Wno-unused-function", f"-I{FOLDER}/../../abi/include"]
    subprocess.run(["cc", *flags, FOLDER / f"{source}.c", "-lm", "-o", library], check=True)
    return library


def findings(binary, library, op, seed, *, fault="", with_reference=False):
    """The kinds of findings in an op that has this fault, or none. An op that was not run is an error."""
    with mock.patch.dict(os.environ, PLANTED=fault, OPDOCK_BIN=str(binary)):
        if with_reference:
            return _findings_with_reference(library, op, seed)
        done = subprocess.run([binary, "check", library, op, "--json", f"--seed={seed}"], stdout=subprocess.PIPE)
    [report] = json.loads(done.stdout)["ops"]
    assert report["status"] != "untested", report["gaps"]
    return [finding["kind"] for finding in report["findings"]]


def _findings_with_reference(library, op, seed):
    import opdock.testing

    try:
        opdock.testing.check(opdock.load(library)[op], getattr(references, op), seed=seed)
    except AssertionError as failure:
        title, *lines = str(failure).splitlines()
        if not title.endswith("fails:") or failure.__cause__:
            raise
        return [line.split(":")[0].strip() for line in lines if not line.startswith("    ")]
    return []
