"""A scripted teacher for the table mapper."""

import re

from distill_pipeline.rollout.agents.table_mapper.mapping import PREDICATES
from distill_pipeline_tests.support.provider import code, step_of, text


def read_the_observation(request):
    if not step_of(request):
        return code("inspect_tables()")
    file, sheet, columns = re.search(r'file "(.*?)", sheet "(.*?)": (.*)', text(request["messages"][3])).groups()
    found = re.findall(r'"(.*?)" is a (\w+)', columns)[:2]
    for (subject, object_), kinds in (zip(*pair, strict=True) for pair in (found, found[::-1]) if len(pair) == 2):
        for predicate in (name for name, expected in PREDICATES.items() if expected == kinds):
            mapping = {"file": file, "sheet": sheet, "subject": subject, "predicate": predicate, "object": object_}
            return code(f"final_answer({mapping})")
    return code("final_answer('It cannot be mapped.')")
