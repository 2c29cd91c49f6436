"""The usual names of columns, as `fields.plain_name` spells them."""

# For generation: what is read, and what is learnt.
ANSWERED = (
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
# An instruction's details, and its answer.
DETAILS, REPLIES = ("input", "context"), ("output", "response", "completion", "answer")
# A row's images, as LLaVA, LLaMA-Factory and image folders have them, and what describes them where nothing asks.
IMAGES, CAPTIONS = ("image", "images", "image_path", "file_name", "file_names"), ("text", "caption", "label")
# For preferences: the two answers, what they answer, and the verdict on a single one.
SIDES, VERDICTS = ("chosen", "rejected"), ("label", "kto_tag")
# The columns that may hold the two answers, in order of precedence. The second is LLaMA-Factory's.
SIDE_COLUMNS = (SIDES, ("chosen_messages", "rejected_messages"))
ANY_SIDE = tuple(name for names in SIDE_COLUMNS for name in names)
PROMPTS = (*CHATS, "instruction", "prompt", "question", "query", "input", "prompt_messages")
# For sampled completions, in order of precedence: the prompt, and what built-in rewards compare them with.
ASKED = ("prompt", *CHATS, "instruction", "question", "problem", "query", "input", "input_ids", "text")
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
LAST_RESORTS = ("question", "query", "document", "input")
# In order of precedence, as `label` usually stands beside other facts about a row.
LABELS = (
    ("label", "labels", "gold_label"),
    ("category", "class", "intent", "sentiment", "emotion", "topic", "tags", "entailment_judgment", "is_duplicate"),
)
SCORES = ("score", "similarity", "similarity_score", "relatedness_score", "rating")

_OTHERS = ("instruction", "system", "translation", "input_ids", "attention_mask", "id", "idx")
_JUDGED = (*ANY_SIDE, "prompt_messages", *VERDICTS, *(f"{name}_ids" for name in (*SIDES, "prompt", "completion")))
KNOWN = frozenset().union(
    *ANSWERED, *TRIPLETS, *PAIRS, *LABELS, CHATS, DETAILS, REPLIES, SINGLES, SCORES, _OTHERS, _JUDGED
)
