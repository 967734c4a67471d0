"""Corpora of connected speech by unexamined volunteers, who are labelled healthy."""

import csv
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from edgevox.audio.files import AUDIO_SUFFIXES
from edgevox.core.errors import EdgevoxError
from edgevox.core.tables import Row, read_rows
from edgevox.schemas.model_card import CorpusCredit
from edgevox_trainer.corpora.files import read_bytes
from edgevox_trainer.corpora.recording import Entry, ExcludedRecording, Recording
from edgevox_trainer.corpora.table import MAX_AGE_YEARS, parse_number, parse_sex

UNEXAMINED = "Nobody examined these volunteers' voices. They are taken as healthy."
COMMON_VOICE = CorpusCredit(
    name="Common Voice",
    credit="Mozilla and its volunteers, Common Voice, commonvoice.mozilla.org. CC0.",
    label_meaning=UNEXAMINED,
)
COSWARA = CorpusCredit(
    name="Coswara",
    credit="Sharma, Krishnan, Kumar and others, Indian Institute of Science, iiscleap/Coswara-Data. "
    "CC BY 4.0.",
    label_meaning=UNEXAMINED,
)
LIBRISPEECH = CorpusCredit(
    name="LibriSpeech",
    credit="Panayotov, Chen, Povey and Khudanpur, LibriSpeech, openslr.org/12. CC BY 4.0.",
    label_meaning=UNEXAMINED,
)

SUBSET_TABLE = "speakers.csv"  # Lists a flat subset of Common Voice or Coswara.
COMMON_VOICE_TABLE = "validated.tsv"
COMMON_VOICE_SUBSET_FILE = re.compile(r"[A-Za-z-]+-[0-9a-f]{8}\.mp3")
# Common Voice records age by decade, with this spelling. Each maps to a typical age within it.
COMMON_VOICE_AGES = {"teens": "17", "twenties": "25", "thirties": "35", "fourties": "45", "fifties": "55"}
COMMON_VOICE_AGES |= {"sixties": "65", "seventies": "75", "eighties": "85", "nineties": "95"}
COSWARA_METADATA = "metadata.json"
# Speaker, chapter and utterance. The utterance's leading 0 keeps a date such as 4-1-2027 from matching.
LIBRISPEECH_STEM = re.compile(r"(\d+)-\d+-0\d{3}")
LIBRISPEECH_PREFIX = "librispeech:"  # of a speaker ID


def is_common_voice(files: Sequence[Path]) -> bool:
    names = {file.name for file in files}
    is_subset = SUBSET_TABLE in names and any(map(COMMON_VOICE_SUBSET_FILE.fullmatch, names))
    return is_subset or COMMON_VOICE_TABLE in names


def read_common_voice(root: Path, files: Sequence[Path]) -> Iterator[Entry]:
    """Yields each speaker's first clip, which bounds the decoding time and gives a speaker one language."""
    seen = set()
    for table in (file for file in files if file.name in (COMMON_VOICE_TABLE, SUBSET_TABLE)):
        if table.name == SUBSET_TABLE:
            rows = iter(read_rows(table, ("path", "speaker", "language"), ("age", "sex")))
        else:
            rows = _read_validated_clips(table)
        for row in rows:
            if row["speaker"] not in seen:
                seen.add(row["speaker"])
                yield Recording(
                    path=table.parent / row["path"],
                    speaker=f"commonvoice:{row['speaker']}",
                    pathological=False,
                    corpus=COMMON_VOICE,
                    age=parse_number(row, "age", maximum=MAX_AGE_YEARS),
                    sex=parse_sex(row, "sex"),
                    language=row["language"],
                    task="speech",
                )


def _read_validated_clips(table: Path) -> Iterator[Row]:
    """Streams an official table. `read_rows` cannot: it has unbalanced quotes and may exceed 500 MB."""
    try:
        with table.open(encoding="utf-8", newline="") as file:
            for clip in csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE, restval=""):
                gender = clip["gender"].partition("_")[0]  # Newer releases write "male_masculine".
                cells = {
                    "path": f"clips/{clip['path']}",
                    "speaker": clip["client_id"],
                    "language": clip.get("locale") or table.resolve().parent.name,
                    "age": COMMON_VOICE_AGES.get(clip["age"], ""),
                    "sex": gender if gender in ("female", "male") else "",
                }
                yield Row(str(table), cells)
    except (OSError, KeyError, ValueError, csv.Error) as error:
        raise EdgevoxError(f"Cannot read {table} ({error!r}): unpack the download again.") from error


def is_coswara(files: Sequence[Path]) -> bool:
    has_metadata = any(file.name in (COSWARA_METADATA, SUBSET_TABLE) for file in files)
    return has_metadata and any(map(_is_counting_task, files))


def read_coswara(root: Path, files: Sequence[Path]) -> Iterator[Entry]:
    """Yields the counting task, except of speakers whose metadata.json reports an illness or exposure."""
    paths = set(files)
    for file in filter(_is_counting_task, files):
        metadata = file.with_name(COSWARA_METADATA)
        try:
            is_healthy = (
                metadata not in paths or json.loads(read_bytes(metadata))["covid_status"] == "healthy"
            )
        except (ValueError, KeyError, TypeError):
            is_healthy = False
        if is_healthy:
            yield Recording(file, f"coswara:{file.parent.name}", False, COSWARA, task="speech")
        else:
            yield ExcludedRecording(file, "covid_status in metadata.json is not healthy")


def _is_counting_task(file: Path) -> bool:
    return file.stem in ("counting", "counting-normal") and file.suffix.lower() in AUDIO_SUFFIXES


def is_librispeech(files: Sequence[Path]) -> bool:
    return any(LIBRISPEECH_STEM.fullmatch(file.stem) for file in files)


def read_librispeech(root: Path, files: Sequence[Path]) -> Iterator[Entry]:
    for file in files:
        if (name := LIBRISPEECH_STEM.fullmatch(file.stem)) and file.suffix.lower() in AUDIO_SUFFIXES:
            yield Recording(file, LIBRISPEECH_PREFIX + name[1], False, LIBRISPEECH, task="speech")
