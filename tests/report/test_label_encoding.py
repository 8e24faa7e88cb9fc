import base64
import zlib

import numpy as np
import pytest

from distseg.report.label_encoding import encode_label_images


def decode_array(encoded):
    return np.frombuffer(zlib.decompress(base64.b64decode(encoded["base64"])), f"<u{encoded['itemSize']}")


@pytest.mark.parametrize(("image_count", "class_count"), [(1, 1), (3, 4), (12, 300)])
def test_encode_label_images_round_trips(image_count, class_count):
    images = np.random.default_rng(0).integers(class_count + 1, size=(image_count, 20, 30), dtype=np.uint16)
    images[1:, 10:] = images[1:, :10]  # These pixels differ only in the image that an overflow would lose.
    encoded = encode_label_images(list(images))
    cells = decode_array(encoded["cells"]).reshape(encoded["height"], encoded["width"])
    np.testing.assert_array_equal([decode_array(table)[cells] for table in encoded["tables"]], images)
