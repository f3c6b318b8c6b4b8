"""The folder of a ladder. Each rung appears there when it is finished, and a later run adds those that it lacks."""

import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Literal

from bitwright.allocate.plan import PLAN_FILE, Record, load_plan, load_record
from bitwright.allocate.request import SizeRequest
from bitwright.errors import BitwrightError
from bitwright.evaluate.results import Score
from bitwright.formats.gguf.ollama.modelfile import MODELFILE, WITH_TOWERS
from bitwright.formats.labels import CARD_FILE
from bitwright.pipeline import keys
from bitwright.pipeline.job import Job
from bitwright.pipeline.manifest import MANIFEST_FILE, load_manifest
from bitwright.pipeline.quantized import Quantized
from bitwright.pipeline.request import Request
from bitwright.pipeline.source import Source
from bitwright.progress import Reporter
from bitwright.store.files import LocalStore, is_inside
from bitwright.store.readout import Task
from bitwright.store.side_files import GENERATION_CONFIG, TEMPLATE, plain_side_files
from bitwright.store.staging import OURS, aside, check_new, scratch_folder
from bitwright.textfiles import write_json

LADDER_FILE = "bitwright_ladder.json"
#: Where the plans, manifests and reports of GGUF rungs are, in a folder each.
RECORDS = "bitwright"

#: A rung with at most this KL counts as close to the source.
CLOSE_KL = 0.05
#: The same for an embedder's cosine distance, and for the KL of an example's scores.
_CLOSE_ON_EXAMPLES = 0.005
_MODELFILES = MODELFILE, MODELFILE + WITH_TOWERS


class Rung(Record):
    """One finished size of a ladder: what was asked for, and where its files are."""

    like: str | None
    bpw: float | None
    #: The files of weights, and the folder of the plan and manifest, from the ladder's folder.
    weights: tuple[str, ...]
    records: str


class LadderRecord(Record):
    """The content of `bitwright_ladder.json`."""

    kind: Literal["bitwright.ladder"] = "bitwright.ladder"
    version: int = 1
    #: A hash of each option that the rungs have in common.
    recipe: dict[str, str] = {}  # noqa: RUF012 - pydantic copies it
    rungs: dict[str, Rung] = {}  # noqa: RUF012
    #: The SHA-256 of each file, in every version that Bitwright wrote. A file with another is the user's.
    written: dict[str, tuple[str, ...]] = {}  # noqa: RUF012
    notes: tuple[str, ...] = ()


def is_close(score: Score) -> bool:
    """Return whether a rung loses so little that a larger one is seldom worth its size."""
    return score.kl <= (CLOSE_KL if score.task is Task.GENERATION else _CLOSE_ON_EXAMPLES)


def suggested(rungs: Sequence[Quantized]) -> Quantized:
    """Return the smallest rung that stays close to the source, or else the largest, among those that passed."""
    sound = [rung for rung in rungs if rung.passed] or rungs
    for rung in sound:
        if rung.comparison and is_close(rung.comparison.artifacts[0]):
            return rung
    return sound[-1]


def as_ladder(request: Request, path: Path) -> Request:
    """Take a single `--like` or `--bpw` as one more rung, if the output is a ladder already."""
    size = request.size
    if not request.rungs and isinstance(size, SizeRequest) and size.label and (path / LADDER_FILE).is_file():
        return replace(request, rungs=(size,))
    return request


class Ladder:
    """A ladder's folder. It refuses rungs that were made in another way, and overwrites nothing of the user's."""

    def __init__(self, path: Path, request: Request, reporter: Reporter) -> None:
        self.path = path
        self._request = request
        self._reporter = reporter
        self._record = LadderRecord()
        #: For each file that the user has changed: where this run puts the new one.
        self._asides: dict[str, Path] = {}
        self._open()

    def _open(self) -> None:
        """Read the ladder's record if there is one, and check that this request fits it."""
        if (self.path / LADDER_FILE).is_file():
            self._record = load_record(LadderRecord, self.path / LADDER_FILE)
        else:
            check_new(self.path, folder=True)
        if not all(is_inside(name) for rung in self._record.rungs.values() for name in (*rung.weights, rung.records)):
            raise BitwrightError(f"{self.path / LADDER_FILE} names files outside its folder. Name a new output.")
        self.check_same(keys.ladder_options(self._request))

    @property
    def notes(self) -> tuple[str, ...]:
        """The format's notices about all the rungs so far, for the card."""
        return self._record.notes

    @contextmanager
    def held(self) -> Iterator[Path]:
        """Hold the folder against other runs, and give a scratch folder within it."""
        created = not self.path.exists()
        try:
            with scratch_folder(self.path / f"{OURS}partial", self.path) as scratch:
                self._open()  # Another run may have added to it since.
                yield scratch
        finally:
            if created:
                with suppress(OSError):  # The folder stays if it has a rung.
                    self.path.rmdir()

    def check_same(self, recipe: Mapping[str, str]) -> None:
        """Refuse to mix rungs that were made in different ways. The recipe has a hash of each thing that they share."""
        for ingredient, digest in recipe.items():
            if self._record.recipe.setdefault(ingredient, digest) != digest:
                raise self._mixed(ingredient)

    def check_same_inputs(self, job: Job) -> None:
        """Refuse a job whose input files are not those of the other rungs. The source must be hashed."""
        is_unrecorded = self._record.rungs and keys.SIDE_FILES not in self._record.recipe
        self.check_same(keys.ladder_inputs(job.source, job.target, corrects=job.corrects, distils=job.distils))
        if is_unrecorded:
            self._check_copies(job.source)

    def _check_copies(self, source: Source) -> None:
        """Compare the source's side files with the ladder's copies, since release 0.5.0 recorded no hash of them."""
        # For each side file, these are the hashes that a copy of today's version may have.
        versions = {name: {digest} for name, digest in source.side_file_hashes.items() if name != CARD_FILE}
        with plain_side_files(source.checkpoint.on_disk(weights=False)) as temporary:
            copies = LocalStore(Path(temporary))
            for name in filter(copies.exists, versions):
                versions[name].add(copies.sha256(name))
            if GENERATION_CONFIG in versions and source.tokenizer.complete_stops(Path(temporary)):
                versions[GENERATION_CONFIG].add(LocalStore(Path(temporary)).sha256(GENERATION_CONFIG))
        rung = next(iter(self._record.rungs.values()))
        folder = "" if rung.records.startswith(f"{RECORDS}/") else f"{rung.records}/"
        for name, digests in versions.items():
            if f"adapter/{name}" in versions:  # The adapter's file took its place.
                continue
            written = self._record.written.get(folder + name.removeprefix("adapter/"), ())
            if not digests.issuperset(written) or (name in (TEMPLATE, GENERATION_CONFIG) and not written):
                raise self._mixed(f"{keys.SIDE_FILES} ({name})")

    def _mixed(self, ingredient: str) -> BitwrightError:
        return BitwrightError(
            f"{self.path} holds a ladder that was made with another {ingredient}, and Bitwright overwrites nothing. "
            "Repeat the command that began it on the same files, or name a new output."
        )

    def lacks(self, stem: str) -> bool:
        """Return whether a rung must be made, and refuse one whose place is taken by the user's files."""
        rung = self._record.rungs.get(stem)
        parts = [file.name for file in self.path.glob(f"{stem}-0*-of-*.gguf")]
        places = rung.weights if rung else [stem, f"{RECORDS}/{stem}", f"{stem}.gguf", *parts]
        for name in places:
            if self._is_users(name):
                raise BitwrightError(
                    f"{self.path / name} is not what Bitwright wrote there, and it overwrites nothing. Move it away."
                )
        if rung and self._is_whole(rung):
            self._reporter.notice(f"{stem} is finished already.")
            return False
        return True

    def add(self, stem: str, size: SizeRequest, made: Quantized, folder: Path, notes: Sequence[str]) -> None:
        """Take a finished output from the scratch folder. GGUF files lie side by side, and share the rest."""
        if made.manifest.format == "gguf":
            (folder / CARD_FILE).unlink()
            for name in _MODELFILES:
                if (folder / name).exists():
                    (folder / name).rename(folder / f"{stem}.{name}")
            records = f"{RECORDS}/{stem}"
            weights = list(made.files)
            # The stem may start as the records' names do.
            moved = [
                file
                for file in folder.iterdir()
                if file.name.startswith("bitwright_") and not file.name.startswith(stem)
            ]
        else:
            records = stem
            weights = [f"{stem}/{name}" for name in made.files]
            moved = list(folder.iterdir())
        (folder / records).mkdir(parents=True)
        for file in moved:
            file.rename(folder / records / file.name)
        self._record.rungs[stem] = Rung(like=size.preset, bpw=size.bpw, weights=tuple(weights), records=records)
        self._record = self._record.model_copy(update={"notes": tuple(dict.fromkeys((*self.notes, *notes)))})
        self.publish(folder)

    def publish(self, folder: Path) -> None:
        """Move the scratch folder's files in. They are recorded first, so that a killed run knows them as its own."""
        store = LocalStore(folder)
        written = self._record.written
        names = sorted(file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file())
        digests = {name: store.sha256(name) for name in names}
        unchanged = {name for name in names if written.get(name, ())[-1:] == (digests[name],)}
        written |= {name: (*written.get(name, ()), digests[name]) for name in names if name not in unchanged}
        write_json(folder / LADDER_FILE, self._record)
        (folder / LADDER_FILE).replace(self.path / LADDER_FILE)
        # A manifest is moved last, since it marks its rung as whole.
        for name in sorted(names, key=lambda name: name.endswith(MANIFEST_FILE)):
            place = self.path / name
            place.parent.mkdir(parents=True, exist_ok=True)
            if not self._is_users(name):
                (folder / name).replace(place)
            elif name not in unchanged:
                (folder / name).replace(self._beside_users(name))
        shutil.rmtree(folder)
        folder.mkdir()

    def finished(self, job: Job, folder: Path) -> tuple[Quantized, list[SizeRequest]]:
        """Return all the whole rungs, and what was asked of each. The suggested one's Modelfile goes to `folder`."""
        whole = {stem: rung for stem, rung in self._record.rungs.items() if self._is_whole(rung)}
        made = {stem: self._load(job, rung) for stem, rung in whole.items()}
        rungs = tuple(sorted(made.values(), key=lambda rung: rung.file_bytes))
        stem = next(stem for stem, rung in made.items() if rung is suggested(rungs))
        for name in _MODELFILES:
            modelfile = self.path / f"{stem}.{name}"
            if made[stem].passed and modelfile.exists():
                shutil.copyfile(modelfile, folder / name)
        asked = [replace(self._request.rungs[0], like=rung.like, bpw=rung.bpw) for rung in whole.values()]
        return replace(rungs[0], output=self.path, rungs=rungs), asked

    def _load(self, job: Job, rung: Rung) -> Quantized:
        records = self.path / rung.records
        files = {Path(name).name: (self.path / name).stat().st_size for name in rung.weights}
        next_step = job.target.next_step(job.source.location, records)
        made = Quantized(records, load_plan(records / PLAN_FILE), load_manifest(records), next_step, files)
        return replace(made, output=self.path / made.model_files[0]) if made.plan.format == "gguf" else made

    def _is_whole(self, rung: Rung) -> bool:
        """Return whether a rung's weights, plan and manifest are all in place."""
        names = (*rung.weights, f"{rung.records}/{PLAN_FILE}", f"{rung.records}/{MANIFEST_FILE}")
        return all((self.path / name).is_file() for name in names)

    def _is_users(self, name: str) -> bool:
        """Return whether something that Bitwright did not write lies under this name."""
        if not (self.path / name).is_file():
            return os.path.lexists(self.path / name)
        return LocalStore(self.path).sha256(name) not in self._record.written.get(name, ())

    def _beside_users(self, name: str) -> Path:
        """Return the place for a new file whose name the user's has. It stays the same throughout a run."""
        if name not in self._asides:
            self._asides[name] = aside(self.path / name)
            self._reporter.notice(f"{self.path / name} was changed, and stays. The new one is {self._asides[name]}.")
        return self._asides[name]
