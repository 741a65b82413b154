from osorch.contracts.results import TaggedEntry
from osorch.contracts.transcript import AuthoredFile, ExecutedCell


def build_cell_entry(source, output="", stream="stdout", **fields):
    outputs = [{"output_type": "stream", "name": stream, "text": output}]
    cell = ExecutedCell(**{"source": source, "outputs": outputs} | fields)
    return TaggedEntry(number=0, kind="cell", time=0, data=cell)


def build_authored_entry(filename):
    data = AuthoredFile(filename=filename, artifact_id="a")
    return TaggedEntry(number=0, kind="authored", time=0, data=data)
