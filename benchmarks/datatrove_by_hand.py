"""The peer for near-duplicates and decontamination: datatrove's MinHash and n-gram filter on plain texts."""

import json
import sys
from pathlib import Path

import numpy as np
from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.decont import NGramsDecontConfig, NGramsDecontFilter
from datatrove.pipeline.dedup import MinhashDedupBuckets, MinhashDedupCluster, MinhashDedupSignature
from datatrove.pipeline.dedup.minhash import MinhashConfig
from datatrove.pipeline.readers import JsonlReader
from datatrove.utils.hashing import create_hash_func
from datatrove.utils.text import ngrams, simplify_text
from datatrove.utils.word_tokenizers import WordTokenizer


class Spaces(WordTokenizer):
    """Its default tokenizer is spaCy's, which is far slower. This gives the peer its best time."""

    def word_tokenize(self, text: str) -> list[str]:
        return text.split()

    sent_tokenize = span_tokenize = word_tokenize


def stage(steps: list, tasks: int) -> None:
    LocalPipelineExecutor(steps, tasks=tasks, workers=min(tasks, 2), start_method="fork").run()


if sys.argv[1] == "minhash":
    config = MinhashConfig()
    stage([JsonlReader("texts"), MinhashDedupSignature("signatures", config, language=Spaces())], 2)
    stage([MinhashDedupBuckets("signatures", "buckets", config=config)], config.num_buckets)
    stage([MinhashDedupCluster("buckets", "removed", config=config)], 1)
else:
    config = NGramsDecontConfig(n_grams=13)
    hash_of = create_hash_func(config.hash_config)
    items = [
        simplify_text(json.loads(line)["question"]).split() for line in Path("eval.jsonl").read_text().splitlines()
    ]
    hashes = [hash_of(" ".join(gram)) for words in items for gram in ngrams(words, 13)]
    Path("index").mkdir(exist_ok=True)
    np.array(hashes, dtype=config.hash_config.np_descr).tofile("index/eval.index.hashes")
    stage([JsonlReader("texts"), NGramsDecontFilter("index", config, language=Spaces())], 2)
