"""MindSpore's functions for export and for weight obfuscation."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from endospore import deploy
from endospore.api.loading import open_selected
from endospore.api.saving import write_contents
from endospore.compat.conventions import value_errors
from endospore.compat.parameters import is_module, module_tensors
from endospore.deploy import secret_file
from endospore.deploy.choosing import LayerSelection
from endospore.deploy.obfuscating import named_tensors
from endospore.deploy.scrambled import Scrambled
from endospore.errors import UnsupportedValueError, UsageError
from endospore.formats.options import Options
from endospore.storage.local import LocalLocation
from endospore.tensors.tree import tensor_refs

Folder = str | os.PathLike[str]


def _named(file_name: Folder, file_format: str) -> str:
    name, suffix = os.fspath(file_name), f".{file_format}".lower()
    return name if name.lower().endswith(suffix) else name + suffix


def _require_gcm(mode: Any) -> None:
    if mode != "AES-GCM":
        raise UsageError(f"exports are encrypted with AES-GCM, not with {mode!r}")


@value_errors()
def export(
    net: Any,
    *inputs: Any,
    file_name: Folder,
    file_format: str,
    enc_key: bytes | None = None,
    enc_mode: str = "AES-GCM",
) -> None:
    """Export a network. `file_format` is "ONNX", or "PT2" for a torch.export archive in place of MindIR."""
    _require_gcm(enc_mode)
    deploy.export(net, inputs, _named(file_name, file_format), format=file_format, key=enc_key)


@value_errors()
def load(
    file_name: Folder, *, dec_key: bytes | None = None, dec_mode: str = "AES-GCM", trust: bool = False
) -> Any:
    """Load an export as a callable module. An archive can run code, so it needs its key or `trust`."""
    _require_gcm(dec_mode)
    return deploy.load(file_name, key=dec_key, trust=trust)


@value_errors()
def convert_model(
    mindir_file: Folder, convert_file: Folder, file_format: str, *, trust: bool = False
) -> None:
    """Convert a torch.export archive to ONNX."""
    deploy.convert(mindir_file, _named(convert_file, file_format), format=file_format, trust=trust)


@value_errors()
def obfuscate_ckpt(
    network: Any,
    ckpt_files: Folder,
    target_modules: Sequence[str] | None = None,
    obf_config: Mapping[str, Any] | None = None,
    saved_path: Folder = "./",
    obfuscate_scale: float = 100,
) -> dict[str, Any]:
    """Write `<stem>_obf.ckpt` for each `.ckpt` file in a folder and in the folders directly in it.

    Returns the secret, which serves all of them: a dict that `json.dump` makes a secret's file of.
    """
    if not is_module(network):
        raise UnsupportedValueError(f"expected a torch module, and got a {type(network).__name__}")
    source, target = Path(ckpt_files), Path(saved_path)
    if not source.is_dir() or not target.is_dir() or (target_modules is None and obf_config is None):
        raise UsageError(
            f"{source} and {target} must be folders, and target_modules or obf_config must be given"
        )
    choice = LayerSelection(target_modules=target_modules, obf_config=obf_config, scale=obfuscate_scale)
    found = (path for pattern in ("*.ckpt", "*/*.ckpt") for path in sorted(source.glob(pattern)))
    files = [path for path in found if path.is_file() and not path.stem.endswith("_obf")]
    if not files:
        raise UsageError(f"there is no .ckpt file in {source}, or in the folders directly in it")
    held = {}
    for path in files:
        with open_selected(LocalLocation(path), Options()) as contents:
            held[path] = named_tensors(contents)
    live = module_tensors(network)
    scrambles = choice.scrambles({name: info for tensors in held.values() for name, info in tensors.items()})
    for path, tensors in held.items():
        shapes = {
            (tensors[n].shape, tuple(getattr(live.get(n), "shape", ()))) for n in scrambles if n in tensors
        }
        if not shapes or any(stored != wanted for stored, wanted in shapes):
            raise UsageError(f"{path} lacks the layers chosen, or has them in other shapes than the network")
    # The network knows its ties, which these files do not keep.
    by_tensor: dict[int, secret_file.Scramble] = {}
    for name, scramble in scrambles.items():
        by_tensor.setdefault(id(live[name]), scramble)
    scrambles = {name: by_tensor[id(tensor)] for name, tensor in live.items() if id(tensor) in by_tensor}
    for path in files:
        written = LocalLocation(target / path.relative_to(source).with_name(f"{path.stem}_obf.ckpt"))
        with open_selected(LocalLocation(path), Options()) as contents:
            stored = {
                ref.name: scrambles[n] for n, ref in tensor_refs(contents.tree).items() if n in scrambles
            }
            write_contents(replace(contents, source=Scrambled(contents.source, stored)), written, Options())
    return secret_file.encode(scrambles)


@value_errors()
def load_obf_params_into_net(
    network: Any,
    target_modules: Sequence[str] | None = None,
    obf_ratios: Mapping[str, Any] | None = None,
    obf_config: Mapping[str, Any] | None = None,
    data_parallel_num: int = 1,
) -> Any:
    """Hook a network so that it undoes the scrambling of the weights that it holds, and return it.

    The secret is `obf_ratios`, or else the keyword `obf_metadata` of the network's calls. What MindSpore's
    own `obfuscate_ckpt` returned is applied where `target_modules` or `obf_config` says. Ours says all that
    is needed, so those are then only checked against the network.
    """
    from endospore.api import live
    from endospore.deploy.outputs import OutputHooks, operands
    from endospore.deploy.unscrambling import attach

    choice = LayerSelection(target_modules=target_modules, obf_config=obf_config)
    tensors = named_tensors(live.capture(network))
    steps = choice.output_steps(tensors)
    if obf_config is not None and not steps:
        choice.scrambles(tensors)
    if type(data_parallel_num) is not int or data_parallel_num < 1:
        raise UsageError(f"data_parallel_num must be at least 1, not {data_parallel_num!r}")
    ours: Any = None
    theirs: OutputHooks | None = None

    def use(metadata: Any) -> None:
        nonlocal ours, theirs
        if ours is None and isinstance(metadata, Mapping) and "format" not in metadata:
            if not steps:
                raise UsageError(
                    "MindSpore's metadata does not say where it applies. Give the target_modules, or the "
                    "obf_config with its network_obf_config, that it was made with."
                )
            if theirs is None:
                operands(metadata, steps)  # Wrong metadata leaves no hooks behind.
                theirs = OutputHooks(network, steps)
            theirs.use(metadata)
        elif metadata is not ours and not (isinstance(metadata, Mapping) and metadata == ours):
            if theirs is not None:
                raise UsageError("this network has MindSpore's metadata already, and cannot take a secret")
            attach(network, secret_file.decode(metadata, "obf_metadata"), origin="obf_metadata")
            ours = metadata

    def forward(*args: Any, obf_metadata: Any = None, **kwargs: Any) -> Any:
        first = ours is None and theirs is None
        if obf_metadata is not None:
            use(obf_metadata)
        elif first:
            raise UsageError("this network needs its secret: call it with obf_metadata=")
        if first and ours is not None:  # This call began before the network's own hooks were there.
            return network(*args, **kwargs)
        return type(network).forward(network, *args, **kwargs)

    if obf_ratios is not None:
        use(obf_ratios)
    network.forward = forward
    return network
