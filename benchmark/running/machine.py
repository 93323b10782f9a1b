"""What a run's options need of this machine: a GPU that torch can use, a compiler, a W&B login."""

import os
import shutil
import subprocess
from pathlib import Path
from typing import Any


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0][:300]


def has_nvidia_gpu() -> bool:
    """One that was hidden on purpose does not count."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or not shutil.which("nvidia-smi"):
        return False
    try:
        return subprocess.run(["nvidia-smi", "-L"], capture_output=True, timeout=10).stdout.startswith(b"GPU")
    except (OSError, subprocess.TimeoutExpired):
        return False


def why_no_gpu() -> str:
    """Why torch cannot use an NVIDIA GPU that is there. Empty if it can, or if there is none."""
    if not shutil.which("nvidia-smi"):
        return ""
    import torch

    if torch.cuda.is_available() or not has_nvidia_gpu():
        return ""
    if not torch.version.cuda:
        return f"torch {torch.__version__} is built without CUDA. Install a CUDA build."
    try:
        torch.cuda.init()
    except Exception as error:
        return f"torch is built for CUDA {torch.version.cuda}, and says: {first_line(error)}"
    return ""


def idle_gpu_warning(script: Path) -> str | None:
    """For --device auto. Once torch has been asked, a copy could no longer choose its GPU, so such a one gets none."""
    if b'environ["CUDA_VISIBLE_DEVICES"]' in script.read_bytes().replace(b"'", b'"'):
        return None
    reason = why_no_gpu()
    return f"Warning: there is a GPU, but training is on the CPU: {reason}" if reason else None


def device_problem(device: str) -> str | None:
    import torch

    try:
        torch.zeros(1, device="cpu" if device == "auto" else device).item()
    except Exception as error:
        reason = why_no_gpu() if device.startswith("cuda") else ""
        return f"--device {device} is not available here: {reason or first_line(error)}\nTry --device cpu."
    return None


def compile_problem() -> str | None:
    import torch

    if torch.__version__ < "2.11":
        return f"--compile needs torch 2.11 or later, not {torch.__version__}."
    compilers = [os.environ["CXX"]] if "CXX" in os.environ else ["g++", "clang++", "cl"]
    return None if any(map(shutil.which, compilers)) else "--compile needs a C++ compiler, such as g++."


def wandb_problem(project: str | None) -> str | None:
    try:
        import wandb
    except ImportError:
        return "--track needs a package: pip install wandb"
    try:
        wandb.Settings(project=project)
    except (wandb.Error, ValueError) as error:
        return f"Change --wandb-project-name. {first_line(error)}"
    remedy = "--track needs a W&B login. Run `wandb login`, or set WANDB_MODE=offline."
    try:
        is_offline = wandb.setup().settings.mode in ("offline", "disabled")
        return None if is_offline or wandb.login(prompt=False) else remedy
    except wandb.Error as error:
        return f"{error}\n{remedy}"


def missing_requirement(options: dict[str, Any]) -> str | None:
    """Of --compile and --track, which would fail only once the run has made its folder."""
    if options.get("compile") and (problem := compile_problem()):
        return problem
    return wandb_problem(options.get("wandb_project_name")) if options.get("track") else None
