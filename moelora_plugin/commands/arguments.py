"""The arguments that the adapter commands share. Imports no torch, so --help answers at once."""

import argparse

from moelora_plugin.settings import HOSTS

LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)  # those that vLLM takes as --max-lora-rank
DEFAULT_LORA_RANK = 16


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def add_adapter_and_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("adapter", metavar="ADAPTER", help="a folder, a file in it, or a hub id")
    parser.add_argument(
        "--model",
        metavar="BASE",
        help="the base model's folder or hub id (default: the one that the adapter names)",
    )


def add_host(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--host", choices=HOSTS, help="default: vllm, or sglang if only that is installed"
    )


def add_dtype(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--dtype",
        choices=("auto", "bfloat16", "float16", "float32"),
        default="auto",
        help="as in vLLM (default: auto, the model's own 16-bit type, else bfloat16)",
    )


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
