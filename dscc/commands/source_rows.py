"""Makes rows of a source, for a model that takes tokens: documents, examples, packed rows, or a mixture of them."""

import glob
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import PurePath

from dscc.runtime.data.batches import Batches
from dscc.runtime.data.encoding.documents import Documents
from dscc.runtime.data.encoding.encode import Encoder
from dscc.runtime.data.encoding.examples import Examples
from dscc.runtime.data.encoding.tokenizer import Templating
from dscc.runtime.data.encoding.turns import Unobeyable
from dscc.runtime.data.mixture import Ingredient, mixed
from dscc.runtime.data.packing import Packed
from dscc.runtime.data.reading.choices import Reading, shares_of
from dscc.runtime.data.reading.records import Source
from dscc.runtime.data.rows import LOSS_MASK, Concatenated, Padded, row_width
from dscc.runtime.data.store.corpus import Corpus
from dscc.runtime.data.store.stream import Head, Stream, is_large
from dscc.runtime.data.store.streamed_rows import StreamedRows
from dscc.runtime.data.windows import Windowed
from dscc.runtime.spec.errors import DsccError
from dscc.runtime.spec.manifest.token_format import TokenFormat

_COMMIT = re.compile(r"@[0-9a-f]{40}")


@dataclass(frozen=True)
class Data:
    batches: Batches
    length: int | None
    """The tokens in the longest row; None for a model that takes something else."""
    limit: int | None
    """The --seq-len that gives these rows. None for examples that only the model limits."""
    notes: tuple[str, ...] = ()
    plain: bool = True
    """Whether each row is taken as it stands, with no template, no rule for a column and no token left out."""
    is_stream: bool = False
    """Whether any of it is tokenised as the run goes on."""


@dataclass(frozen=True)
class Options:
    length: int | None
    seed: int
    usual_length: int
    templating: Templating | None = None
    must_fill: bool = True
    """Whether documents that are too short for one row are refused."""
    resumed: bool = False
    """Such a run may have trained on rows that are refused today, and leaves those out."""
    pack: bool = False
    reading: Reading = field(default_factory=Reading)
    needs_count: bool = False
    """Whether the number of rows has to be known before the first step."""

    def row_length(self, format: TokenFormat) -> int:
        return self.length or min(self.usual_length, format.max_length or self.usual_length)


@dataclass(frozen=True)
class RowMaker:
    model: str
    tokenizer: str | None
    format: TokenFormat
    options: Options

    def data(self, source: Source) -> Data:
        row_width(self.format, self._length)
        weights = self.options.reading.mix
        data = self._mixed(source.parts, weights) if weights else self._unmixed(source)
        notes = (*source.notes, *data.notes)
        if self.options.reading.token_dtype and not any(part.token_files for part in source.each):
            notes += (f"--token-dtype is for token files, and does not apply to {source.name}",)
        return replace(data, notes=notes)

    @property
    def _length(self) -> int:
        return self.options.row_length(self.format)

    @cached_property
    def _encoder(self) -> Encoder:
        return Encoder(self.tokenizer, self.format.vocab, self.format.causal, self.options.templating or Templating())

    def _mixed(self, sources: Sequence[Source], weights: tuple[float, ...]) -> Data:
        maker = replace(self, options=replace(self.options, must_fill=True))
        parts, ingredients = [maker._unmixed(source) for source in sources], []
        if not all(isinstance(part.batches.rows, Concatenated) for part in parts):  # Their lengths go in one table.
            ahead = replace(maker, options=replace(maker.options, reading=replace(self.options.reading, stream=False)))
            parts = [ahead._unmixed(x) if part.is_stream else part for x, part in zip(sources, parts, strict=True)]
        for name, part, weight in zip(_short_names(sources), parts, shares_of(weights), strict=True):
            assert isinstance(part.batches.rows, Concatenated | Padded | Packed)
            ingredients.append(Ingredient(name, part.batches.rows, part.batches.order, weight))
        rows, order = mixed(ingredients)
        length = max(part.length or 0 for part in parts)
        limit = length if all(part.limit for part in parts) else None
        notes = tuple(note for part in parts for note in part.notes)
        batches, is_stream = Batches(rows, self.options.seed, own_order=order), any(part.is_stream for part in parts)
        return Data(batches, length, limit, notes, plain=False, is_stream=is_stream)

    def _unmixed(self, source: Source) -> Data:
        parts = source.each
        if any(part.token_files for part in parts):
            each, notes = zip(*map(self._documents_in, parts), strict=True)
            data = self._of_documents(Documents.joined(each), source.name)
            return replace(data, notes=(*(note for some in notes for note in some), *data.notes))
        if streamed := self._streamed(source):
            return streamed
        corpus, notes = self._corpus(source)
        if corpus.examples:
            data = self._of_examples(corpus, source.name)
        else:
            data = self._of_documents(corpus.documents(), source.name)
        return replace(data, notes=(*notes, *data.notes), plain=corpus.plain)

    def _streamed(self, source: Source) -> Data | None:
        """None for a source that is tokenised ahead: a small one, or one of examples that is known to end."""
        options = self.options
        if options.needs_count:
            require_end(source, options, "--epochs")
            return None
        if options.reading.stream is False or not is_large(source):
            return None
        head = Head.of(source, self._encoder)
        if head.longest_example and not source.may_be_endless:
            return None
        data = self._streamed_examples(source, head) if head.longest_example else self._streamed_documents(source, head)
        note = f"{source.name} is tokenised as it is needed; --no-stream does that first, and shuffles all of its rows"
        return replace(data, notes=(note, *head.notes, *data.notes), plain=False, is_stream=True)

    def _streamed_documents(self, source: Source, head: Head) -> Data:
        self._require_trainable(source.name)
        format, length = self.format, self._length
        stream = self._stream(source, head, length)
        if self.options.pack:
            return self._streamed_table(stream, head, source.name, format)
        order = Windowed(stream, source.name, length, step=length, overlap=format.overlap)
        rows = Concatenated(stream.documents(), format, row_width(format, length))
        return Data(Batches(rows, self.options.seed, own_order=order), length, length)

    def _streamed_examples(self, source: Source, head: Head) -> Data:
        """The longest is not known, so a limit is set."""
        format, asked = self._examples_format(source.name), self.options.length
        roomy = max(self.options.usual_length, 2 * (head.longest_example or 0))
        length = asked or min(roomy, format.max_length or roomy)
        data = self._streamed_table(self._stream(source, head, length), head, source.name, format)
        note = f"any example of {source.name} above {length} tokens is cut; --seq-len sets that limit"
        return data if asked else replace(data, notes=(note,))

    def _stream(self, source: Source, head: Head, length: int) -> Stream:
        rows = StreamedRows(row_width(self.format, length), self.format.overlap, self.options.pack)
        return Stream(source, self._encoder, head, rows)

    def _streamed_table(self, stream: Stream, head: Head, name: str, format: TokenFormat) -> Data:
        """Its examples, or the pieces of its documents."""
        padded = Padded(stream.examples(), head.digest, format, is_stream=True)
        length = padded.length
        rows = Packed(padded, length, stream.folder, padded.count, head.digest) if self.options.pack else padded
        return Data(Batches(rows, self.options.seed, own_order=Windowed(stream, name, length)), length, length)

    def _documents_in(self, source: Source) -> tuple[Documents, tuple[str, ...]]:
        """With notes."""
        if not source.token_files:
            corpus, notes = self._corpus(source)
            if corpus.examples:
                raise DsccError(
                    f"{source.name} says which tokens to predict, and token files do not",
                    "to train on both kinds, give their shares with --mix",
                )
            return corpus.documents(), notes
        dtype, notes = self.options.reading.token_dtype, ()
        documents = Documents.in_place(source.token_files, dtype, self.format.vocab)
        if not documents.tokens:
            raise DsccError(f"{source.name} is empty")
        if dtype and (other := next((file for file in documents.files if file.dtype.name != dtype), None)):
            notes += (f"{other.path} is read as {other.dtype.name}, as its header says; --token-dtype is {dtype}",)
        if self.options.pack and not all(file.ends for file in documents.files):
            notes += (f"{source.name} does not say where its documents end, so --pack takes a file for one",)
        return documents, notes

    def _corpus(self, source: Source) -> tuple[Corpus, tuple[str, ...]]:
        """With notes."""
        encoder = self._encoder
        try:
            corpus = Corpus.of(source, encoder)
        except Unobeyable:
            if not self.options.resumed:
                raise
            corpus = Corpus.of(source, replace(encoder, leaves_out=True))
        notes = corpus.notes
        if encoder.templating.template and not corpus.templated:
            notes += (f"no row of {source.name} is a conversation, so --chat-template changes none",)
        return corpus, notes

    @property
    def _can_ignore(self) -> bool:
        return self.format.labels is not None or LOSS_MASK in self.format.ones

    def _require_trainable(self, name: str) -> None:
        """Refuses documents that the model cannot learn from."""
        if self.format.labels and not self.format.causal:
            raise DsccError(
                f"{self.model} does not predict the next token, so on {name} it would learn to copy its input",
                "give rows with input_ids and labels",
                "for texts with a label, name a classifier: --arg architectures=BertForSequenceClassification, "
                "or the like",
            )
        if self.options.pack and not self._can_ignore:
            raise DsccError(
                f"--pack pads documents, and {self.model} has no way to keep the padding out of its loss",
                f"give its batch labels or a {LOSS_MASK}, or leave --pack out",
            )

    def _of_documents(self, documents: Documents, name: str) -> Data:
        self._require_trainable(name)
        format, length = self.format, self._length
        if self.options.pack:
            return self._packed_documents(documents, name)
        width = row_width(format, length)
        if documents.tokens < width and self.options.must_fill:
            raise DsccError(
                f"{name} has {documents.tokens} tokens, and one row needs {width}",
                "give a longer text, or a smaller --seq-len",
            )
        return Data(Batches(Concatenated(documents, format, width), self.options.seed), length, length)

    def _packed_documents(self, documents: Documents, name: str) -> Data:
        format, length = self.format, self._length
        pieces, short = Examples.pieces(documents, row_width(format, length), format.overlap)
        if not pieces.count:
            raise DsccError(f"no row of {name} has a token to predict", "under --pack, a document needs two tokens")
        rows = Packed.of(Padded(pieces, documents.digest, format), length)
        note = f"{short:,} of the documents in {name} are left out, as they have no token to predict"
        return Data(Batches(rows, self.options.seed), length, length, (note,) if short else ())

    def _of_examples(self, corpus: Corpus, name: str) -> Data:
        """Unless a length was asked for, only the model's limit cuts an example."""
        format, asked = self._examples_format(name), self.options.length
        length = asked or format.max_length
        examples = corpus.fitting(length and row_width(format, length))
        within = f" among the first {length}" if length else ""
        if not examples.count:
            raise DsccError(
                f"no row of {name} has a token to predict{within}",
                "use a larger --seq-len" if asked else None,
                "a conversation needs a turn of the assistant's",
            )
        counts = {
            f"are cut to {length} tokens" + ("" if asked else ", the model's limit"): examples.cut,
            f"are left out, as they have no token to predict{within}": corpus.examples - examples.count,
        }
        notes = (f"{count:,} of {corpus.examples:,} rows of {name} {fate}" for fate, count in counts.items() if count)
        return replace(of_padded(Padded(examples, corpus.digest, format), self.options), notes=tuple(notes))

    def _examples_format(self, name: str) -> TokenFormat:
        if not self._can_ignore:
            raise DsccError(
                f"{name} says which tokens to predict, and {self.model} has no way to take that",
                f"give its batch labels or a {LOSS_MASK}, or train on plain text",
            )
        if self.format.causal:  # Padding is out of sight only for a model that looks backwards.
            return self.format
        return replace(self.format, ones=tuple(dict.fromkeys((*self.format.ones, "attention_mask"))))


def require_end(source: Source, options: Options, user: str) -> None:
    """Refuses to read all of a stream, or of what may never end unless the user has said that it does."""
    if options.reading.stream:
        way_out = "end it by --steps or --tokens" if options.resumed else "leave --stream out"
        raise DsccError(f"{user} needs all rows before the first step, and the run streams its data", way_out)
    if options.reading.stream is None and source.may_be_endless and is_large(source):
        raise DsccError(
            f"{user} needs all rows before the first step, and {source.name} may be endless",
            "if it ends, add --no-stream, or return something that has a length",
        )


def of_padded(rows: Padded, options: Options) -> Data:
    """The examples, each in a row of its own unless they are packed."""
    if not options.pack:
        return Data(Batches(rows, options.seed), rows.length, options.length)
    length = max(rows.length, options.row_length(rows.format))
    return Data(Batches(Packed.of(rows, length), options.seed), length, options.length)


def _short_names(sources: Sequence[Source]) -> list[str]:
    """The shortest ends of their paths that tell them apart, however a resume spells them."""
    paths = [PurePath(_COMMIT.sub("", source.place)).parts for source in sources]

    def end(path: tuple[str, ...]) -> str:
        others = set(paths) - {path}
        for count in range(1, len(path)):
            if not glob.has_magic(path[-count][0]) and all(other[-count:] != path[-count:] for other in others):
                return "/".join(path[-count:])
        return str(PurePath(*path))

    names = list(map(end, paths))
    return [name if names.count(name) == 1 else f"{name} ({number})" for number, name in enumerate(names, 1)]
