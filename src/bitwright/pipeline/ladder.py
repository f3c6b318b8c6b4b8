"""The folder of a ladder. Each rung appears there when it is finished, and a later run adds those that it lacks."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Literal

from bitwright.allocate.plan import PLAN_FILE, Record, load_plan, load_record
from bitwright.allocate.request import SizeRequest
from bitwright.errors import BitwrightError
from bitwright.formats.gguf.modelfile import MODELFILE
from bitwright.formats.labels import CARD_FILE
from bitwright.pipeline.job import Job
from bitwright.pipeline.manifest import MANIFEST_FILE, load_manifest
from bitwright.pipeline.output import Quantized
from bitwright.pipeline.request import Request
from bitwright.progress import Reporter
from bitwright.store.files import LocalStore, is_inside
from bitwright.store.staging import OURS, aside, check_new, scratch_folder
from bitwright.textfiles import write_json

LADDER_FILE = "bitwright_ladder.json"
#: Where the plans, manifests and reports of GGUF rungs are, in a folder each.
RECORDS = "bitwright"

_CLOSE_KL = 0.05


class Rung(Record):
    like: str | None
    bpw: float | None
    #: The files of weights, and the folder of the plan and manifest, from the ladder's folder.
    weights: tuple[str, ...]
    records: str


class LadderRecord(Record):
    kind: Literal["bitwright.ladder"] = "bitwright.ladder"
    version: int = 1
    #: A hash of each option that the rungs have in common.
    recipe: dict[str, str] = {}  # noqa: RUF012 - pydantic copies it
    rungs: dict[str, Rung] = {}  # noqa: RUF012
    #: The SHA-256 of each file, in every version that Bitwright wrote. A file with another is the user's.
    written: dict[str, tuple[str, ...]] = {}  # noqa: RUF012
    notes: tuple[str, ...] = ()


def suggested(rungs: Sequence[Quantized]) -> Quantized:
    """The smallest that stays close to the source, or else the largest."""
    return next((r for r in rungs if r.comparison and r.comparison.artifacts[0].kl <= _CLOSE_KL), rungs[-1])


class Ladder:
    def __init__(self, path: Path, request: Request, reporter: Reporter) -> None:
        self.path, self._request, self._reporter, self._record = path, request, reporter, LadderRecord()
        self._asides: dict[str, Path] = {}
        self._open()

    def _open(self) -> None:
        if (self.path / LADDER_FILE).is_file():
            self._record = load_record(LadderRecord, self.path / LADDER_FILE)
        else:
            check_new(self.path, folder=True)
        if not all(is_inside(name) for rung in self._record.rungs.values() for name in (*rung.weights, rung.records)):
            raise BitwrightError(f"{self.path / LADDER_FILE} names files outside its folder. Name a new output.")
        request, settings = self._request, self._request.settings
        options = {"to": request.format.name, **asdict(request.rungs[0]), **request.options.model_dump()}
        options |= {key: getattr(request.labels, key) for key in ("name", "base_model", "split")}
        options |= {"effort": settings.effort, "tokens": settings.tokens, "seed": settings.seed}
        options["set"] = options.pop("pins")
        self.check_same({f"--{k.replace('_', '-')}": v for k, v in options.items() if k not in ("like", "bpw")})

    @property
    def notes(self) -> tuple[str, ...]:
        return self._record.notes

    @contextmanager
    def held(self) -> Iterator[Path]:
        """Hold the folder against other runs, and give a scratch folder within it."""
        created = not self.path.exists()
        try:
            with scratch_folder(self.path / f"{OURS}partial", self.path) as scratch:
                self._open()  # another run may have added to it since
                yield scratch
        finally:
            if created:
                with suppress(OSError):  # it has a rung
                    self.path.rmdir()

    def check_same(self, options: Mapping[str, object]) -> None:
        """Refuse to mix rungs that were made in different ways."""
        for option, value in options.items():
            digest = hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
            if self._record.recipe.setdefault(option, digest) != digest:
                raise BitwrightError(
                    f"{self.path} holds a ladder that was made with another {option}, and Bitwright overwrites "
                    "nothing. Repeat the command that began it, or name a new output."
                )

    def lacks(self, stem: str) -> bool:
        """Whether a rung must be made. Refuses one whose place is taken."""
        rung = self._record.rungs.get(stem)
        taken = [stem, f"{RECORDS}/{stem}", f"{stem}.gguf", *(f.name for f in self.path.glob(f"{stem}-0*-of-*.gguf"))]
        for name in rung.weights if rung else taken:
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
        gguf = made.manifest.format == "gguf"
        records, weights = f"{RECORDS}/{stem}" if gguf else stem, list(made.files)
        if gguf:
            (folder / CARD_FILE).unlink()
            (folder / MODELFILE).rename(folder / f"{stem}.{MODELFILE}")
        own = list(folder.glob("bitwright_*" if gguf else "*"))
        (folder / records).mkdir(parents=True)
        for file in own:
            file.rename(folder / records / file.name)
        weights = weights if gguf else [f"{stem}/{name}" for name in weights]
        self._record.rungs[stem] = Rung(like=size.preset, bpw=size.bpw, weights=tuple(weights), records=records)
        self._record = self._record.model_copy(update={"notes": tuple(dict.fromkeys((*self.notes, *notes)))})
        self.publish(folder)

    def publish(self, folder: Path) -> None:
        """Move the scratch folder's files in. They are recorded first, so that a killed run knows them as its own."""
        store, written = LocalStore(folder), self._record.written
        names = sorted(file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file())
        for name in names:
            written[name] = tuple(dict.fromkeys((*written.get(name, ()), store.sha256(name) or "")))
        write_json(folder / LADDER_FILE, self._record)
        (folder / LADDER_FILE).replace(self.path / LADDER_FILE)
        for name in sorted(names, key=lambda name: name.endswith(MANIFEST_FILE)):
            place = self.path / name
            place.parent.mkdir(parents=True, exist_ok=True)
            if self._is_users(name):
                place = self._beside_users(name)
            (folder / name).replace(place)
        shutil.rmtree(folder)
        folder.mkdir()

    def finished(self, job: Job, folder: Path) -> tuple[Quantized, list[SizeRequest]]:
        """All the rungs there are, with what was asked of each. The suggested one's Modelfile goes to `folder`."""
        whole = {stem: rung for stem, rung in self._record.rungs.items() if self._is_whole(rung)}
        made = {stem: self._load(job, rung) for stem, rung in whole.items()}
        rungs = tuple(sorted(made.values(), key=lambda rung: rung.file_bytes))
        stem = next(stem for stem, rung in made.items() if rung is suggested(rungs))
        if (modelfile := self.path / f"{stem}.{MODELFILE}").exists():
            shutil.copyfile(modelfile, folder / MODELFILE)
        asked = [replace(self._request.rungs[0], like=rung.like, bpw=rung.bpw) for rung in whole.values()]
        return replace(rungs[0], output=self.path, rungs=rungs), asked

    def _load(self, job: Job, rung: Rung) -> Quantized:
        records = self.path / rung.records
        files = {Path(name).name: (self.path / name).stat().st_size for name in rung.weights}
        next_step = job.target.next_step(job.source.location, records)
        made = Quantized(records, load_plan(records / PLAN_FILE), load_manifest(records), next_step, files)
        return replace(made, output=self.path / made.model_files[0]) if made.plan.format == "gguf" else made

    def _is_whole(self, rung: Rung) -> bool:
        """The manifest is moved last."""
        names = (*rung.weights, f"{rung.records}/{PLAN_FILE}", f"{rung.records}/{MANIFEST_FILE}")
        return all((self.path / name).is_file() for name in names)

    def _is_users(self, name: str) -> bool:
        if not (self.path / name).is_file():
            return os.path.lexists(self.path / name)
        return LocalStore(self.path).sha256(name) not in self._record.written.get(name, ())

    def _beside_users(self, name: str) -> Path:
        """One place for each file in a run, however often it is rewritten."""
        if name not in self._asides:
            self._asides[name] = aside(self.path / name)
            self._reporter.notice(f"{self.path / name} was changed, and stays. The new one is {self._asides[name]}.")
        return self._asides[name]
