"""Export a model as GGUF, for llama.cpp or Ollama. The export is kept only if the real server passes its checks."""

import json
import os
import shlex
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from accelerate.utils.memory import clear_device_cache
from transformers import AutoTokenizer, GenerationConfig

from ds_toolkit.checkpoints.export import require_empty
from ds_toolkit.checkpoints.output_folder import CHOOSE_ANOTHER, CONFIG
from ds_toolkit.checkpoints.store import partial_path, staging
from ds_toolkit.checkpoints.tensor_files import sync
from ds_toolkit.errors import UserError, explaining_os_errors
from ds_toolkit.models.source import open_model
from ds_toolkit.serving import programs, servers
from ds_toolkit.serving.modelfile import go_template, modelfile
from ds_toolkit.serving.programs import CONVERTER, Programs
from ds_toolkit.serving.verification import Expected, ExportMismatchError, verify
from ds_toolkit.setup.job import build_job
from ds_toolkit.setup.rank import RunContext
from ds_toolkit.train.job import Job
from ds_toolkit.utils import words
from ds_toolkit.utils.files import write_json

GGUF, MODELFILE, VERIFICATION = "model.gguf", "Modelfile", "verification.json"
_ADDS_START = "tokenizer.ggml.add_bos_token"
_GGUF_TYPES = {"float32": "f32", "bfloat16": "bf16", "float16": "f16"}


@dataclass(frozen=True)
class ServedExport:
    """An export for a server, as the user has asked for it."""

    format: Literal["gguf", "ollama"]
    quantization: str | None
    output_dir: Path
    programs: Programs
    # Writes the model as a plain Hugging Face model into a new folder.
    write_plain: Callable[[Path], None]

    def require_programs(self) -> None:
        server = "ollama" if self.format == "ollama" else "llama-server"
        for name in (CONVERTER, server, *(["llama-quantize"] if self.quantization else [])):
            self.programs.command(name)

    def write(self, context: RunContext) -> dict[str, Any]:
        """Convert the model that the settings name, verify it, and return the content of verification.json."""
        require_empty(self.output_dir)
        context.screen.phase("reading the data")
        job = self._job(context)
        expected = Expected.without_answers(job)
        if self.format == "ollama" and any(case.question.tools for case in expected.cases):
            raise UserError("The rows have tools, which the template for Ollama does not write. Use --format gguf.")
        folder = self.output_dir.resolve()
        with (
            explaining_os_errors(f"Cannot write {self.output_dir}", CHOOSE_ANOTHER),
            staging(partial_path(folder)) as staged,
        ):
            self._convert(context, expected, staged)
            expected = expected.answered(context, job)
            clear_device_cache(garbage_collection=True)
            try:
                report = self._verified(context, expected, staged)
            except ExportMismatchError as error:
                raise ExportMismatchError(f"Nothing was exported. {error}") from None
            write_json(staged / VERIFICATION, report)
            sync(*staged.iterdir(), staged)
            staged.replace(folder)
        context.screen.facts(self._summary(report))
        return report

    def _job(self, context: RunContext) -> Job:
        refusal = UserError(f"--format {self.format} takes a decoder that writes text from text. Drop --format.")
        source = open_model(context.settings, with_tokenizer=False)
        if not source.head.generates or source.is_encoder or source.config.is_encoder_decoder:
            raise refusal
        job = build_job(context.settings, context.strategy, context.world)
        if job.source.processor:
            raise refusal
        return job

    def _convert(self, context: RunContext, expected: Expected, folder: Path) -> None:
        """Write the unquantised GGUF file into `folder`, and for Ollama the Modelfile."""
        if overrides := metadata_overrides(expected.tokenizer, expected):
            self.programs.command("llama-quantize")
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            context.screen.phase("writing the plain model")
            self.write_plain(plain := Path(scratch) / "model")
            tokenizer = AutoTokenizer.from_pretrained(plain, trust_remote_code=context.settings.trust_remote_code)
            if self.format == "ollama":
                server_adds_start = _adds_start_token(tokenizer) and _ADDS_START not in overrides
                template = go_template(tokenizer, tokenizer.bos_token if server_adds_start else "")
                stops = [expected.tokenizer.decode([token]) for token in expected.stop_tokens]
                text = modelfile(GGUF, template, stops, GenerationConfig.from_pretrained(plain))
                (folder / MODELFILE).write_text(text, encoding="utf-8")
            context.screen.phase("converting to GGUF")
            dtype = _GGUF_TYPES[json.loads((plain / CONFIG).read_bytes()).get("dtype") or "float32"]
            options = [
                "--outfile",
                str(folder / GGUF),
                "--outtype",
                dtype,
                f"--model-name={self.output_dir.resolve().name}",
            ]
            failure = "Nothing was exported, since llama.cpp cannot convert this model"
            programs.run(
                [*self.programs.command(CONVERTER), plain, *options], failure, os.environ | {"HF_HUB_OFFLINE": "1"}
            )
        if overrides:
            options = [word for key, value in overrides.items() for word in ("--override-kv", f"{key}={value}")]
            self._rewrite(folder / GGUF, "copy", options)

    def _rewrite(self, gguf: Path, quantization: str, options: Sequence[str] = ()) -> None:
        """Replace a GGUF file with what llama-quantize makes of it."""
        rewritten = gguf.with_suffix(".new")
        command = [*self.programs.command("llama-quantize"), *options, str(gguf), str(rewritten), quantization]
        programs.run(command, f"Nothing was exported, since llama-quantize failed at {quantization}")
        rewritten.replace(gguf)

    def _verified(self, context: RunContext, expected: Expected, folder: Path) -> dict[str, Any]:
        """Verify the GGUF file in `folder`. If it is to be quantised, do that, and verify the result too."""

        def check(is_quantised: bool) -> dict[str, Any]:
            context.screen.phase("starting the server")
            if self.format == "ollama":
                running = servers.ollama(self.programs, folder / MODELFILE, expected.tokenizer, expected.context_length)
            else:
                running = servers.llama_server(self.programs, folder / GGUF, expected.context_length)
            with running as server, context.screen.showing_bars():
                return verify(server, expected, context.screen, is_quantised) | {
                    "bytes": (folder / GGUF).stat().st_size
                }

        report: dict[str, Any] = {
            "format": self.format,
            "rows_left_out": expected.left_out,
            "unquantised": check(is_quantised=False),
        }
        if self.quantization:
            context.screen.phase(f"quantising to {self.quantization}")
            self._rewrite(folder / GGUF, self.quantization)
            report |= {"quantization": self.quantization, "quantised": check(is_quantised=True)}
        return report

    def _summary(self, report: dict[str, Any]) -> dict[str, str]:
        rows = words.counted(report["unquantised"]["rows"], "row")
        facts = {"verified": f"on {rows}, the server makes the same prompt tokens, and stops at the turn's end"}
        if count := report["rows_left_out"]:
            facts["left out"] = (
                f"{words.counted(count, 'row')}: too long, or with a token such as <|im_end|> in the text"
            )
        for label, key in (("unquantised", "unquantised"), (self.quantization, "quantised")):
            if label:
                found = report[key]
                facts[label] = (
                    f"{found['whole_answers']:.0%} of the answers and {found['next_tokens']:.1%} of the next tokens "
                    f"match the trained model's; {words.size(found['bytes'])}"
                )
        if self.format == "ollama":
            return facts | {"serve with": f"ollama create NAME -f {shlex.quote(str(self.output_dir / MODELFILE))}"}
        return facts | {"serve with": f"llama-server --jinja --model {shlex.quote(str(self.output_dir / GGUF))}"}


def metadata_overrides(tokenizer: Any, expected: Expected) -> dict[str, str]:
    """Return the GGUF metadata to override, so that llama.cpp starts and stops as training did.

    llama.cpp adds a start token to every prompt if the tokenizer would, whereas transformers adds none to a chat. And
    llama.cpp stops at the tokenizer's end token, whereas transformers stops at those of the generation config. The
    tokenizer itself is left as it is, because the converter recognises it by the tokens that it makes of a test text.
    """
    overrides = {}
    if _adds_start_token(tokenizer) and expected.cases[0].tokens[0] != tokenizer.bos_token_id:
        overrides[_ADDS_START] = "bool:false"
    if expected.stop_tokens[0] != tokenizer.eos_token_id:
        overrides["tokenizer.ggml.eot_token_id"] = f"int:{expected.stop_tokens[0]}"
    return overrides


def _adds_start_token(tokenizer: Any) -> bool:
    return bool(tokenizer.bos_token and tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id)
