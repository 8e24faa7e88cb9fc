from functools import reduce

import numpy as np
import pytest
from helpers import make_multispectral_image

from distseg.core.chunk import read_chunk
from distseg.core.windows import ChunkGrid
from distseg.pipeline.request import create_segment_request
from distseg.pipeline.segmentation import run_pipeline
from distseg.pipeline.statistics import create_preview_accumulator, create_table_accumulator
from distseg.scan.context import open_context

FACTORIES = [create_preview_accumulator, create_table_accumulator]


@pytest.mark.parametrize("factory", FACTORIES)
def test_accumulator_contract(factory):
    """The result depends neither on the chunking nor on the merge order, and a chunk may have no valid pixel."""
    image = make_multispectral_image(50)
    image[:20, :20] = 0
    request = create_segment_request(image, None, False, {"k": 4, "nodata": 0})
    with open_context(request.options.execution) as context:
        prediction = run_pipeline(request, context)
        accumulator = factory(prediction, context)

    def compute_result(chunk_side):
        chunks = [read_chunk(prediction.raster, window) for window in ChunkGrid((50, 50), (chunk_side, chunk_side))]
        np.random.default_rng(0).shuffle(chunks)
        states = (accumulator.compute_state(chunk, prediction.labels.compute_chunk(chunk)) for chunk in chunks)
        return vars(accumulator.finalize_state(reduce(accumulator.merge_states, states)))

    np.testing.assert_equal(compute_result(13), compute_result(50))
