"""Set an embedder or a reranker beside llama.cpp's own quantization of it, with both served by llama-server.

    python benchmarks/retrieval.py MODEL TEXT FOLDER --llama-cpp CHECKOUT

The source runs in Sentence Transformers, so nothing of Bitwright's takes part in the scoring. TEXT has a paragraph on
each line. An embedder gets their starts. A reranker gets a few words of one as a query, and it among its neighbours.
"""

import argparse
import subprocess
import sys
from pathlib import Path
from random import Random

import torch
from huggingface_hub import snapshot_download
from local_server import llama_server
from sentence_transformers import CrossEncoder, SentenceTransformer

import bitwright

TEXTS = 200
CHARACTERS = 300
QUERIES = 40
CANDIDATES = 8


def score_embedders(model: str, texts: list[str], server: Path, files: list[Path]) -> None:
    """Print each file's cosine distance to the source, and its overlap of the ten nearest neighbours."""

    def neighbours(vectors: torch.Tensor) -> torch.Tensor:
        return (vectors @ vectors.T).fill_diagonal_(-2).topk(10).indices

    expected = SentenceTransformer(model, device="cpu").encode(texts, convert_to_tensor=True, normalize_embeddings=True)
    for file in files:
        with llama_server(file, "--embeddings", program=server, timeout=None) as post:
            found = torch.tensor([post("v1/embeddings", input=text)["data"][0]["embedding"] for text in texts])
        distance = 1 - (found * expected).sum(-1).mean()
        overlap = (neighbours(found)[:, :, None] == neighbours(expected)[:, None]).any(-1).float().mean()
        print(f"{file}: {file.stat().st_size:,} bytes, 1 - cosine {distance:.5f}, neighbours {overlap:.1%}")


def score_rerankers(model: str, texts: list[str], server: Path, files: list[Path]) -> None:
    """Print how often each file orders two passages as the source does, and picks the same best one."""
    random = Random(0)
    asked = []
    for first in random.sample(range(len(texts) - CANDIDATES), QUERIES):
        passages = texts[first : first + CANDIDATES]
        asked.append((" ".join(random.choice(passages).split()[3 : 3 + random.randint(3, 12)]), passages))
    source = CrossEncoder(model, device="cpu")
    expected = torch.stack([source.predict([(q, p) for p in found], convert_to_tensor=True) for q, found in asked])
    for file in files:
        with llama_server(file, "--reranking", program=server, timeout=None) as post:
            ranked = [post("rerank", query=query, documents=passages)["results"] for query, passages in asked]
        by_index = (sorted(results, key=lambda result: result["index"]) for results in ranked)
        found = torch.tensor([[result["relevance_score"] for result in results] for results in by_index])
        same_order = (found[:, :, None] > found[:, None])[expected[:, :, None] > expected[:, None]].float().mean()
        same_best = (found.argmax(1) == expected.argmax(1)).float().mean()
        print(f"{file}: {file.stat().st_size:,} bytes, same order {same_order:.1%}, same best {same_best:.1%}")


def main() -> None:
    """Make the files that the folder lacks, and score them."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--llama-cpp", type=Path, required=True, help="a checkout with its converter and a build")
    parser.add_argument("--server", type=Path, help="llama-server, if that build has none")
    parser.add_argument("--preset", default="Q4_0")
    given = parser.parse_args()
    programs = given.llama_cpp / "build" / "bin"
    ours = given.folder / "bitwright"
    if not ours.exists():
        bitwright.quantize(given.model, ours, to="gguf", like=given.preset, llama_cpp=given.llama_cpp)

    in_float = given.folder / "float.gguf"
    theirs = given.folder / "llama.cpp.gguf"
    folder = snapshot_download(given.model, local_files_only=True, allow_patterns="*.json")
    convert = [sys.executable, given.llama_cpp / "convert_hf_to_gguf.py", folder, "--outfile", in_float]
    if not theirs.exists():
        if subprocess.run([*convert, "--outtype", "f16"], capture_output=True, check=False).returncode:
            print("llama.cpp's converter fails on this model, so llama-quantize is given Bitwright's file in float.")
            bitwright.quantize(given.model, given.folder / "float", to="gguf", bits="float", effort="quick")
            in_float = given.folder / "float" / "model.gguf"
        subprocess.run([programs / "llama-quantize", in_float, theirs, given.preset], capture_output=True, check=True)

    lines = [line.strip() for line in given.text.read_text(encoding="utf-8").splitlines()]
    texts = [line[:CHARACTERS] for line in lines if len(line) > CHARACTERS // 3][:TEXTS]
    is_reranker = bitwright.load_manifest(ours).source.task == "text-ranking"
    score = score_rerankers if is_reranker else score_embedders
    score(given.model, texts, given.server or programs / "llama-server", [ours / "model.gguf", theirs])


if __name__ == "__main__":
    main()
