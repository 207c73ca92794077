"""The manual's C samples and shell commands do what its pages say."""

import os
import re
import subprocess

import pytest
import torch
from transformers import LlamaConfig, LlamaModel

from processes import ROOT

PAGES = [ROOT / "README.md", ROOT / "tests/README.md", *sorted(ROOT.glob("docs/*.md"))]
TEXT = {str(page.relative_to(ROOT)): page.read_text() for page in PAGES}
SAMPLES = re.findall(r"```c\n(.*?)```\n\n```text\n(.*?)```", TEXT["docs/c.md"], re.DOTALL)


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", TEXT[page], re.DOTALL)


def shell(script, build, **variables):
    script = re.sub(r"\bbuild\b", str(build), script)
    command, environment = ["bash", "-ec", script], os.environ | variables
    return subprocess.check_output(command, cwd=ROOT, env=environment, text=True)


def test_every_c_sample_is_checked():
    counts = {page: len(blocks(page, "c")) for page in TEXT if blocks(page, "c")}
    assert counts == {"docs/c.md": len(SAMPLES), "docs/mpi.md": 1}


@pytest.mark.parametrize(("source", "output"), SAMPLES, ids=range(len(SAMPLES)))
def test_sample(build, tmp_path, source, output):
    program = tmp_path / "sample"
    command = ["cc", "-std=c11", "-Wall", "-Wextra", "-Werror", f"-I{ROOT}/include", "-xc", "-"]
    command += [f"-L{build}", f"-Wl,-rpath,{build}", "-lhalftile", "-lm", "-o", program]
    subprocess.run(command, input=source, text=True, check=True)
    assert subprocess.check_output([program], text=True) == output


def test_the_decoder_layer_prints_what_llama_computes():
    """To within the rounding of its int8 cache."""
    (printed,) = (output for source, output in SAMPLES if "run_layer" in source)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1, "vocab_size": 4}
    model = LlamaModel(LlamaConfig(num_attention_heads=2, num_key_value_heads=1, **sizes))
    model.norm = torch.nn.Identity()
    names = ["input_layernorm", "post_attention_layernorm"]
    names += [f"self_attn.{name}_proj" for name in "qkvo"]
    names += [f"mlp.{name}_proj" for name in ("gate", "up", "down")]
    tokens = torch.empty(7, 64)
    made_up = [*(model.layers[0].get_submodule(name).weight.data for name in names), tokens]
    counts = [tensor.numel() for tensor in made_up]
    numbers = torch.arange(sum(counts)) ** 2 % 101 / 64 - 0.8
    for tensor, values in zip(made_up, numbers.split(counts)):
        tensor.copy_(values.view_as(tensor))

    expected = torch.empty(7)
    with torch.no_grad():
        for rows in [0, 1, 2, 5], [3, 4, 6]:
            expected[rows] = model(inputs_embeds=tokens[None, rows]).last_hidden_state[0, :, 0]
    found = torch.tensor([float(word) for word in printed.split()])
    torch.testing.assert_close(found, expected, rtol=0, atol=0.02 * expected.abs().max())


def test_installing_and_linking(build, tmp_path):
    (script,), (source, output) = blocks("docs/c.md", "sh"), SAMPLES[0]
    (tmp_path / "program.c").write_text(source)
    install, use = script.split("\n", 1)
    assert shell(f"{install}\ncd\n{use}./program", build, HOME=str(tmp_path)).endswith(output)


def test_the_mpi_example_prints_what_its_page_says(build):
    expected = blocks("docs/mpi.md", "text")[0].splitlines()
    printed = shell(blocks("docs/mpi.md", "sh")[0], build).splitlines()
    assert sorted(printed[-len(expected) :]) == sorted(expected)


def test_the_mpi_sample_is_taken_from_the_example():
    lines = [line.strip() for line in blocks("docs/mpi.md", "c")[0].splitlines()]
    example = iter(line.strip() for line in (ROOT / "mpi/example.c").read_text().splitlines())
    assert [line for line in lines if line and line not in example] == []


def test_every_goal_that_is_named_exists(make):
    goals = set(
        re.findall(r"(?:`|^)make ([a-z][a-z0-9-]+)(?=`| +[A-Z#]|$)", "\n".join(TEXT.values()), re.M)
    )
    assert {"run", "vit", "fuzz-calls"} <= goals
    result = make("--dry-run", *sorted(goals))
    assert result.returncode == 0, result.stderr
