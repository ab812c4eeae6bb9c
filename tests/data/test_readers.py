import shutil

import numpy as np
import pytest
from PIL import Image, ImageOps

import wsod
from wsod.data.alignment import align_ground_truth
from wsod.data.image_files import scan_image_files
from wsod.data.layouts import read_dataset

NAMES = ["a.jpg", "b b.v2.JPG", "sub/café.png"]
TAGS = {"a.jpg": ("cat", "sofa"), "b b.v2.JPG": ("cat",), "sub/café.png": ()}


@pytest.fixture
def directory(tmp_path):
    (tmp_path / "sub").mkdir()
    for name in NAMES:
        Image.new("RGB", (8, 8)).save(tmp_path / name, "PNG")
    for name in (".DS_Store", "._a.jpg"):
        (tmp_path / name).write_bytes(b"\0")
    return tmp_path


def read_table(directory, text):
    (directory / "tags.csv").write_bytes(text.encode() if isinstance(text, str) else text)
    return read_dataset(directory)


@pytest.mark.parametrize(
    "text",
    [
        'image,tags\na.jpg,"cat, sofa"\nb b.v2.JPG,cat\nsub/café.png,\n',
        "image,tags\na.jpg,cat;sofa\nb b.v2.JPG,cat\nsub/café.png",
        "image,tags\na.jpg,cat,sofa\nb b.v2.JPG,cat,\nsub/café.png,,\n",
        "\ufeffImage ; TAGS\r\na.jpg;cat,sofa\r\n\r\n;\r\nb b.v2.JPG;cat\r\nsub\\café.png;\r\n",
        "My images,\n\ntags\timage\ncat;sofa\t./a.jpg\nCat \tb b.v2.jpg\n\tcafe\u0301.png\n",
        "image,tags\ra.jpg,cat\ra.jpg,sofa\rb b.v2.JPG,cat\rsub/café.png,\r",
        'image,note,tags,\na.jpg,x, "cat,sofa",\nb b.v2.JPG,,cat\nsub/café.png,,\n',
        "File Name,Label\na.jpg,cat\na.jpg,sofa\nb b.v2,cat\ncafé.png,\n",
        "filename, cat, sofa\na.jpg,1,1\nb b.v2.JPG,TRUE,0\nsub/café.png,0.0,\n",
        "image;cat;sofa\na.jpg;1E+00;1,0\nb b.v2.JPG;x;no\nsub/café.png;0;\n",
        """,image,tags\n0,a.jpg,"['cat', 'sofa']"\n1,b b.v2.JPG,['cat']\n2,café.png,[]\n""",
    ],
)
def test_table_dialects_give_the_same_tags(directory, text):
    dataset = read_table(directory, text)
    assert {image.name: image.tags for image in dataset.images} == TAGS
    assert dataset.notes == []


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "needs a header"),
        ("what,where\na.jpg,cat\n", "a column 'image'"),
        ("image,note\na.jpg,cat\n", "a column 'tags' or a 0/1"),
        (
            "image,cat\na.jpg,1\ncafé.png,0\nb b.v2.JPG,2\n",
            "line 4: the column 'cat' must be 0 or 1",
        ),
        ("image,tags\n", "empty"),
        ("image,tags\na.jpg,cat\nx.jpg,cat\n,dog\n", r"(?s)line 3.*'x.jpg' is missing.*line 4"),
        ("image,tags,split\na.jpg,cat,sofa,train\n", "line 2 has too many cells"),
        ('image,tags\na.jpg,"cat\nb b.v2.JPG,cat\n', "never closed"),
        ("image,tags\nsub/café.png,x\n".encode("cp1252"), "UTF-8"),
    ],
)
def test_bad_tables_report_the_cause(directory, text, cause):
    with pytest.raises(wsod.WsodError, match=cause):
        read_table(directory, text)


def test_a_bare_name_in_two_directories_is_ambiguous(directory):
    shutil.copytree(directory / "sub", directory / "other")
    with pytest.raises(wsod.WsodError, match=r"could be any of other/café.png, sub/café.png"):
        read_table(directory, "image,tags\ncafé.png,cat\n")


def test_unlisted_images_are_reported_and_splits_are_read(directory):
    dataset = read_table(directory, "image,split,tags\na.jpg,Train,cat\ncafé.png,val,cat\n")
    assert "b b.v2.JPG" in dataset.notes[0]
    assert dataset.splits == {"train": [0], "val": [1]}


def test_inspect_names_every_corrupt_image(directory):
    read_table(directory, "image,tags\n" + "".join(f"{name},cat\n" for name in NAMES))
    for name in NAMES[:2]:
        (directory / name).write_text("oops")
    with pytest.raises(wsod.WsodError, match=r"(?s)a.jpg is corrupt.*v2.JPG is corrupt"):
        wsod.inspect(directory)


BOX = "<bndbox><xmin>11</xmin><ymin>21.5</ymin><xmax>30</xmax><ymax>40</ymax></bndbox>"


@pytest.fixture
def voc(scenes, tmp_path):
    return shutil.copytree(scenes, tmp_path / "voc")


def read_with_annotation(voc, body, prolog=""):
    text = f"{prolog}<annotation>{body}</annotation>"
    (voc / "Annotations" / "generated-00000.xml").write_text(text)
    return read_dataset(voc)


def test_voc_boxes_move_to_pixel_edges_and_parts_are_not_objects(voc):
    part = f"<part><name>head</name>{BOX.replace('11', '15')}</part>"
    dataset = read_with_annotation(
        voc,
        f"<filename>wrong.jpg</filename><object>{part}<name> person </name>{BOX}</object>"
        f"<object><name>Ball</name><difficult>1</difficult>{BOX}</object>",
    )
    image = dataset.images[0]
    assert (image.tags, image.difficult) == (("ball", "person"), ("ball",))
    assert dataset.ground_truth[image.name].boxes.tolist() == [[10, 20.5, 30, 40]] * 2
    assert dataset.ground_truth[image.name].labels == ("person", "ball")


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
@pytest.mark.parametrize("ignores_rotation", [True, False])
def test_ground_truth_follows_exif_rotation(voc, orientation, ignores_rotation):
    image, exif = Image.new("L", (64, 48)), Image.Exif()
    image.paste(255, (10, 20, 30, 40))
    exif[274], path = orientation, voc / "JPEGImages" / "generated-00000.jpg"
    image.save(path, "PNG", exif=exif)
    displayed = ImageOps.exif_transpose(Image.open(path))
    annotated = image if ignores_rotation else displayed
    sides = zip(
        ("xmin", "ymin", "xmax", "ymax"), np.add(annotated.getbbox(), [1, 1, 0, 0]), strict=True
    )
    box = "".join(f"<{side}>{value}</{side}>" for side, value in sides)
    size = f"<size><width>{annotated.width}</width><height>{annotated.height}</height></size>"
    dataset = read_with_annotation(
        voc, f"{size}<object><name>a</name><bndbox>{box}</bndbox></object>"
    )
    objects = align_ground_truth(dataset, scan_image_files(dataset.images)).ground_truth[
        dataset.images[0].name
    ]
    assert objects.boxes.tolist() == [list(displayed.getbbox())]


def test_voc_objects_need_no_boxes(voc):
    dataset = read_with_annotation(voc, "<object><name>ball</name></object>")
    assert dataset.images[0].tags == ("ball",)
    assert dataset.images[0].name not in dataset.ground_truth


def test_voc_splits_come_from_image_sets_or_a_holdout(voc):
    (voc / "ImageSets/Main/ball_test.txt").write_text("generated-00000 -1\n")
    assert wsod.inspect(voc)["splits"] == {"test": 6, "trainval": 17}
    (voc / "ImageSets/Main/test.txt").unlink()
    (voc / "ImageSets/Main/ball_test.txt").unlink()
    assert "6 images are in no split" in wsod.inspect(voc)["notes"][0]
    shutil.rmtree(voc / "ImageSets")
    assert wsod.inspect(voc)["splits"] == {"test": 4, "train": 19}


@pytest.mark.parametrize(
    ("body", "prolog", "cause"),
    [
        ("<object>", "", "not valid XML"),
        (f"<object>{BOX}</object>", "", "object 1 has no name"),
        (f"<object><name>a</name>{BOX.replace('11', 'nan')}</object>", "", "<xmin> is 'nan'"),
        ("&a;", '<!DOCTYPE x [<!ENTITY a "b">]>', "entities"),
    ],
)
def test_bad_annotations_name_their_file(voc, body, prolog, cause):
    with pytest.raises(wsod.WsodError, match=f"generated-00000.xml.*{cause}"):
        read_with_annotation(voc, body, prolog)


def test_entities_are_refused_in_utf_16_and_namespaces_are_ignored(voc):
    file = voc / "Annotations/generated-00000.xml"
    file.write_text(
        '<annotation xmlns="urn:a"><object><name>é</name></object></annotation>', "utf-16"
    )
    assert read_dataset(voc).images[0].tags == ("é",)
    file.write_text('<!DOCTYPE x [<!ENTITY a "b">]><annotation>&a;</annotation>', "utf-16")
    with pytest.raises(wsod.WsodError, match="entities"):
        read_dataset(voc)


def test_missing_voc_files_are_named(voc):
    (voc / "JPEGImages/generated-00001.jpg").unlink()
    (voc / "Annotations/generated-00002.xml").unlink()
    with pytest.raises(
        wsod.WsodError, match=r"(?s)01.xml: its image is missing.*02.xml is missing"
    ):
        read_dataset(voc)


def test_empty_and_missing_paths_are_rejected(tmp_path):
    with pytest.raises(wsod.WsodError, match="is empty"):
        read_dataset(tmp_path)
    with pytest.raises(wsod.WsodError, match=r"does not exist.*voc2007"):
        read_dataset("voc2077")


def test_a_voc_box_of_no_area_is_only_a_tag_and_a_size_of_zero_is_ignored(voc):
    degenerate_object = f"<object><name>star</name>{BOX.replace('11', '30')}</object>"
    size = "<size><width>0</width><height>0</height></size>"
    dataset = read_with_annotation(
        voc, f"{size}{degenerate_object}<object><name>ball</name>{BOX}</object>"
    )
    objects = align_ground_truth(dataset, scan_image_files(dataset.images)).ground_truth[
        dataset.images[0].name
    ]
    assert (dataset.images[0].tags, objects.labels) == (("ball", "star"), ("ball",))
    assert objects.boxes.tolist() == [[10, 20.5, 30, 40]]
    assert "no area" in dataset.notes[0]
