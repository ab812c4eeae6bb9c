"""Mixes: YAML files that join several data sets into one, under one list of classes."""

from collections.abc import Callable
from dataclasses import replace

from pydantic import BaseModel
from upath import UPath

from wsod.config.recipes import validate_model
from wsod.data.assembly import Annotation, DatasetBuilder
from wsod.data.dataset import Dataset, format_names, match_class_names, normalize_name
from wsod.errors import WsodError
from wsod.storage import resolve_sibling_path


class MixPart(BaseModel, extra="forbid", coerce_numbers_to_str=True):
    data: str
    splits: dict[str, str]  # the part's split -> the mix's split


class MixManifest(BaseModel, extra="forbid", coerce_numbers_to_str=True):
    parts: dict[str, MixPart]
    rename: dict[str, str] = {}
    keep: list[str] = []  # the only classes to keep, after renaming; all if empty


def read_mix(file: UPath, content: dict, read_part: Callable[[str], Dataset]) -> Dataset:
    """``content`` is the parsed YAML of ``file``."""
    mix = validate_model(MixManifest, content, file)
    builder, notes, aliases, classes_by_part = DatasetBuilder({}), [], {}, {}
    unmatched, old_names = {*mix.rename, *mix.keep}, list(mix.rename)
    for part_name, part in mix.parts.items():
        dataset = read_part(resolve_sibling_path(file, part.data))
        classes = sorted({tag for split in part.splits for tag in dataset.get_classes(split)})
        builder.class_lists.append(dict(enumerate(classes)))
        new_names = {name: name for name in classes}
        for name, index in match_class_names(classes, old_names).items():
            new_names[name] = aliases[name] = mix.rename[old_names[index]]
            unmatched.discard(old_names[index])
        if mix.keep:
            kept = match_class_names(classes, mix.keep)
            kept |= match_class_names(aliases.values(), mix.keep)
            unmatched -= {mix.keep[index] for index in kept.values()}
            new_names = {old: new for old, new in new_names.items() if new in kept}
        aliases |= {old: new_names.get(new, new) for old, new in dataset.class_aliases.items()}
        classes_by_part[part_name] = set(map(normalize_name, new_names.values()))
        notes += dataset.notes

        for part_split, split in part.splits.items():
            for image in dataset.get_split_images(part_split):
                name = f"{part_name}/{image.name}"
                annotations = [Annotation(tag, (), tag in image.difficult) for tag in image.tags]
                if truth := dataset.ground_truth.get(image.name):
                    annotations += map(
                        Annotation, truth.labels, truth.boxes.tolist(), truth.difficult, strict=True
                    )
                    builder.sizes[name] = truth.size
                builder.annotations[name] = [
                    annotation._replace(label=new_names[annotation.label])
                    for annotation in annotations
                    if annotation.label in new_names
                ]
                builder.urls[name] = image.url
                builder.splits[split].append(name)
    if unmatched:
        raise WsodError(f"{file}: no part has the class {format_names(unmatched)}")
    for part_name, part_classes in classes_by_part.items():
        if missing := set().union(*classes_by_part.values()) - part_classes:
            notes.append(
                f"no image of '{part_name}' is tagged {format_names(missing)}, so all count as "
                "negatives for them: use rename for other spellings, and keep to drop classes"
            )
    return replace(builder.build_dataset(file, "mix", notes), class_ids={}, class_aliases=aliases)
