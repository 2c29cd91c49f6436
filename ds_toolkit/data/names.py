"""Lists the column names that are recognised without a flag, normalised as by `fields.plain_name`."""

# For generative tasks: pairs of an input column and its answer column.
SOURCE_TARGET_PAIRS = (
    *(("prompt", answer) for answer in ("completion", "response", "answer", "output")),
    *((source, answer) for source in ("question", "query") for answer in ("answer", "response")),
    *((source, "summary") for source in ("dialogue", "article", "document", "text")),
    *((f"{source}_text", f"{target}_text") for source, target in (("source", "target"), ("input", "target"))),
    *(("article", answer) for answer in ("highlights", "abstract")),
    ("input_text", "output_text"),
    ("problem", "solution"),
    ("source", "target"),
    ("src", "tgt"),
    ("src", "trg"),
    ("input", "output"),
    ("input", "target"),
    ("inputs", "targets"),
    ("text", "target"),
)
CHATS = ("messages", "conversations", "conversation")
# For instruction rows: the columns with further input, and the columns with the answer.
DETAILS, REPLIES = ("input", "context"), ("output", "response", "completion", "answer")
# The image columns of LLaVA, LLaMA-Factory and image folders, and the caption columns of rows without a question.
IMAGES, CAPTIONS = ("image", "images", "image_path", "file_name", "file_names"), ("text", "caption", "label")
# For preferences: the columns of the two answers, and the columns that label a single answer as good or bad.
SIDES, VERDICTS = ("chosen", "rejected"), ("label", "kto_tag")
# The column pairs that may hold the two answers, in order of precedence. LLaMA-Factory uses the second pair.
SIDE_COLUMNS = (SIDES, ("chosen_messages", "rejected_messages"))
ANY_SIDE = tuple(name for names in SIDE_COLUMNS for name in names)
PROMPTS = (*CHATS, "instruction", "prompt", "question", "query", "input", "prompt_messages")
# For GRPO, in order of precedence: the prompt columns, and the reference answers that built-in rewards use.
SAMPLING_PROMPTS = ("prompt", *CHATS, "instruction", "question", "problem", "query", "input", "input_ids", "text")
ANSWERS = ("answer", "ground_truth", "solution", "target", "completion", "output", "response")

# For classification and embeddings.
TRIPLETS = (
    *((first, "positive", "negative") for first in ("anchor", "query")),
    ("query", "pos", "neg"),
    ("sent0", "sent1", "hard_neg"),
)
_SUFFIXES = (("1", "2"), ("_1", "_2"), ("_a", "_b"))
PAIRS = (
    *((stem + first, stem + second) for stem in ("sentence", "text", "question") for first, second in _SUFFIXES),
    *(("query", second) for second in ("positive", "pos", "passage", "document")),
    ("anchor", "positive"),
    ("premise", "hypothesis"),
    ("question", "sentence"),
    ("question", "passage"),
    ("sent0", "sent1"),
    ("text", "text_pair"),
)
SINGLES = ("text", "sentence", "review", "content", "comment_text", "tweet", "utterance", "message")
FALLBACK_TEXTS = ("question", "query", "document", "input")
# The first group takes precedence, because a `label` column usually has other metadata columns beside it.
LABELS = (
    ("label", "labels", "gold_label"),
    ("category", "class", "intent", "sentiment", "emotion", "topic", "tags", "entailment_judgment", "is_duplicate"),
)
SCORES = ("score", "similarity", "similarity_score", "relatedness_score", "rating")

# For rerankers. A candidate column holds one text or a list of texts, and a relevance column has a value for each.
QUERIES = ("query", "question", "anchor")
POSITIVES = ("positive", "positives", "pos", "positive_passages")
CANDIDATES = ("passage", "document", "doc", "passages", "documents", "docs", "candidates")
RELEVANCES = ("label", "labels", "relevance", "score", "scores")
# For token classification: words with a tag for each, or a text with a list of spans.
WORDS, TAGS = ("tokens", "words"), ("ner_tags", "ner", "tags", "labels", "label", "pos_tags", "upos")
SPANS = ("entities", "spans", "labels", "label", "ents")
# For speech recognition, in order of precedence. Common Voice has `path` and `sentence`, and NeMo `audio_filepath`.
CLIPS = ("audio", "audio_filepath", "audio_path", "audio_file", "file_name", "file", "path", "wav")
TRANSCRIPTS = ("text", "sentence", "transcription", "transcript")

# Every column name that helps to recognise a header line or a row.
KNOWN = frozenset().union(
    *SOURCE_TARGET_PAIRS,
    *TRIPLETS,
    *PAIRS,
    *LABELS,
    CHATS,
    DETAILS,
    REPLIES,
    SINGLES,
    SCORES,
    ANY_SIDE,
    VERDICTS,
    (*WORDS, "ner_tags", "entities", "audio", "audio_filepath", "transcription", "transcript"),
    ("prompt_messages", "prompt_ids", "completion_ids", "chosen_ids", "rejected_ids"),
    ("instruction", "system", "translation", "input_ids", "attention_mask", "id", "idx"),
)
