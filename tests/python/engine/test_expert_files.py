"""Checkpoints with experts as their own tools write them (tests/formats/experts), and those that must be refused."""

import json
from pathlib import Path

import pytest
import torch
from ampflash import _native
from ampflash.checkpoints.experts import per_expert
from ampflash.errors import StartupError
from ampflash.specs import StoredTensor
from driver import generate, spec_of, started
from safetensors.torch import load_file, save_file

FORMATS = Path(__file__).parents[2] / "formats" / "experts"
NAMES = sorted(path.name for path in FORMATS.iterdir())
GEMMA, QWEN = "model.layers.0.", "model.layers.0.mlp."


def changed(name, folder, change=dict, **settings):
    """A copy of a fixture, with `settings` in its config, and the tensors that `change` makes of its own."""
    (folder / "config.json").write_text(json.dumps(json.loads((FORMATS / name / "config.json").read_text()) | settings))
    tensors = change(load_file(FORMATS / name / "model.safetensors"))
    save_file(
        {key: each.contiguous() for key, each in tensors.items() if each is not None}, folder / "model.safetensors"
    )
    return folder


def assert_logprobs_of(name, folder, device, all_ranks=(1, 2)):
    expected = load_file(FORMATS / name / "expected.safetensors")
    assert len(expected["lengths"]) >= 4
    for ranks in all_ranks:
        with started(folder, device, ranks=ranks, max_model_len=64, max_num_seqs=1) as engine:
            for length, exact in zip(expected["lengths"], expected["logprobs"], strict=True):
                top = generate(engine, expected["prompt"][:length].tolist(), 1, top_logprobs=20).tokens[0].top
                assert max(abs(logprob - exact[token]) for token, logprob in top) <= 2 * expected["bf16_error"] < 0.25


def weight_bytes(folder, **options):
    return _native.plan(spec_of(folder, "cpu", **options)).weight_bytes


@pytest.mark.parametrize("name", NAMES)
def test_logprobs_are_those_of_the_tools_dequantized_weights(device, name):
    assert_logprobs_of(name, FORMATS / name, device)


@pytest.mark.parametrize("name", NAMES)
def test_the_config_alone_gives_the_size_of_the_weights(name):
    assert weight_bytes(FORMATS / name, load_format="dummy") == weight_bytes(FORMATS / name)


@pytest.mark.parametrize(("name", "words"), [("autoround", 12), ("autoround-model-free", 16)])
def test_autoround_leaves_a_short_last_group_or_pads_it(name, words):
    """The fixtures must keep the features of Intel's 26B that other engines misread."""
    tensors = load_file(FORMATS / name / "model.safetensors")
    assert [len(tensors[f"{GEMMA}experts.0.down_proj.{part}"]) for part in ("qweight", "scales")] == [words, 2]
    assert name == "autoround" or f"{GEMMA}router.proj.qweight" in tensors


def test_a_mixed_config_needs_no_entry_for_the_values_of_a_global_layer(tmp_path):
    """Gemma's global layers have no v_proj, so a config that widens attention names only the other three."""
    settings = json.loads((FORMATS / "autoround" / "config.json").read_text())["quantization_config"]
    widened = {f"{GEMMA}self_attn.{name}_proj": {"bits": 8} for name in "qko"}
    settings["extra_config"] = settings.get("extra_config", {}) | widened
    folder = changed("autoround", tmp_path, quantization_config=settings)
    assert weight_bytes(folder, load_format="dummy") > weight_bytes(FORMATS / "autoround")


def test_experts_that_the_config_leaves_out_are_refused(tmp_path):
    with pytest.raises(StartupError, match="its config has no experts"):
        weight_bytes(changed("ct-stacked", tmp_path, enable_moe_block=False))


def test_gate_and_up_have_a_scale_each_in_a_stack_with_one_scale_a_matrix():
    stack = StoredTensor(name="layers.0.experts.gate_up_proj_scale", path="", offset=100, dtype="F32", shape=(2, 2))
    assert [(each.name, each.offset, each.shape) for each in per_expert([stack], "model")] == [
        (f"layers.0.experts.{name}_proj.weight_scale", offset, (1,))
        for name, offset in (("0.gate", 100), ("0.up", 104), ("1.gate", 108), ("1.up", 112))
    ]


def test_gate_and_up_share_the_act_order_of_their_stack():
    stack = StoredTensor(
        name="layers.0.experts.gate_up_proj.weight_g_idx", path="", offset=0, dtype="I32", shape=(2, 64)
    )
    assert [(each.offset, each.shape) for each in per_expert([stack], "model")] == 2 * [(0, (64,))] + 2 * [(256, (64,))]


def test_gemmas_experts_may_have_vllms_names(tmp_path, device):
    def renamed(tensors):
        assert any(name.startswith(f"{GEMMA}experts.") for name in tensors)
        return {name.replace(".experts.", ".moe.experts."): each for name, each in tensors.items()}

    assert_logprobs_of("autoround", changed("autoround", tmp_path, renamed), device, [1])


def test_stacks_may_be_named_without_weight(tmp_path, device):
    """cyankiwi's 26B has `down_proj_packed` where llm-compressor writes `down_proj.weight_packed`."""

    def renamed(tensors):
        return {name.replace(".weight_", "_") if ".experts." in name else name: each for name, each in tensors.items()}

    assert_logprobs_of("ct-stacked", changed("ct-stacked", tmp_path, renamed), device, [1])


def test_experts_of_one_layer_may_differ_in_format(tmp_path, device):
    """One expert gets groups of 16 inputs, which no kernel has, and another zero points that it does not need."""

    def mixed(tensors):
        scales, first = f"{QWEN}experts.1.down_proj.weight_scale", f"{QWEN}experts.2.up_proj.weight_"
        # Without a code of 0, lowering every code and zero point by one changes no weight.
        packed = tensors[f"{first}packed"]
        codes = torch.stack([packed >> 4 * index & 15 for index in range(8)])
        has_room = (codes.unflatten(2, (2, 4)).amin((0, 3)) > 0).int()
        lowered = packed - 0x11111111 * has_room.repeat_interleave(4, 1)
        zeros = sum((8 - has_room[index::8]).long() << 4 * index for index in range(8)).int()
        assert has_room.any()
        return tensors | {
            scales: tensors[scales].repeat_interleave(2, 1),
            f"{first}packed": lowered,
            f"{first}zero_point": zeros,
        }

    assert_logprobs_of("ct", changed("ct", tmp_path, mixed), device)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("ct", {f"{QWEN}experts.3.up_proj.weight_scale": None}, "no tensor .*experts.3.up_proj.weight_scale"),
        (
            "ct",
            {f"{QWEN}experts.0.up_proj.weight_global_scale": torch.ones(1)},
            "global_scale, which .* not understand",
        ),
        ("ct", {f"{QWEN}gate.e_score_correction_bias": torch.ones(4)}, "correction_bias, which .* not understand"),
        ("ct", {f"{QWEN}experts.down_proj_scale": torch.ones(4, 64, 2)}, "down_proj.weight_scale twice"),
        ("ct", {f"{QWEN}gate.weight": torch.ones(5, 64)}, r"shape \[5, 64\] but"),
        (
            "ct-stacked",
            {f"{GEMMA}experts.down_proj_bias": torch.ones(3, 64)},
            "down_proj_bias, which .* not understand",
        ),
        ("ct-stacked", {f"{GEMMA}mlp.up_proj.pre_quant_scale": torch.ones(64)}, "pre_quant_scale, which"),
        ("ct-stacked", {f"{GEMMA}moe.down_proj_packed": torch.ones(3)}, "moe.down_proj_packed, which"),
        ("ct-stacked", {f"{GEMMA}experts.down_proj.weight_packed": torch.ones(64, 24)}, "no stack of experts"),
        ("ct-stacked", {f"{GEMMA}router.per_expert_scale": None}, "no tensor .*per_expert_scale"),
        # llm-compressor can write FP8 stacks as bf16, with their scales still to be applied.
        ("fp8-stacked", {f"{QWEN}experts.down_proj": torch.ones(4, 64, 64).bfloat16()}, "as BF16, but with scales"),
        # A count of groups that was rounded down would drop the last inputs.
        ("autoround", {f"{GEMMA}experts.1.down_proj.scales": torch.ones(1, 64)}, r"shape \[1, 64\] but"),
    ],
)
def test_what_would_be_misread_is_refused_by_name(tmp_path, name, changes, message):
    with pytest.raises((StartupError, _native.Error), match=message):
        weight_bytes(changed(name, tmp_path, lambda tensors: tensors | changes))


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("ct", {"num_experts": 512, "num_experts_per_tok": 10}, "chooses 10 of 512 experts"),
        ("ct", {"num_experts_per_tok": 5}, "chooses 5 of 4 experts"),
        ("ct", {"moe_intermediate_size": 100}, "experts of width 100"),
        ("ct", {"mlp_only_layers": [0]}, "mlp_only_layers"),
        ("ct-stacked", {"hidden_size": 8192}, "with experts, only up to 4096"),
        ("ct-stacked", {"hidden_size_per_layer_input": 64}, "both experts and per-layer inputs"),
    ],
)
def test_shapes_that_the_kernels_lack_are_refused(tmp_path, name, settings, message):
    with pytest.raises((StartupError, _native.Error), match=message):
        weight_bytes(changed(name, tmp_path, **settings), load_format="dummy")
