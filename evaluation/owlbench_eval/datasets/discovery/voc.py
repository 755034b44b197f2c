"""Discovery of Pascal VOC XML files, and of the split lists in ImageSets/Main."""

from pathlib import Path

from owlbench._internal.text import fold_case, format_count, format_list, quote_value
from owlbench.errors import InvalidInputError
from owlbench_eval.datasets.discovery.unsupported import identify_format
from owlbench_eval.datasets.ids import validate_unique
from owlbench_eval.datasets.paths import (
    list_children,
    list_files,
    normalize_separators,
    read_lines,
    remove_image_suffix,
)
from owlbench_eval.datasets.source import Source, VocSource


def find_voc_sources(directory: Path) -> dict[str, Source]:
    """Return a source for each non-empty split list, or else one for all the XML files."""
    list_paths = [
        path
        for image_sets in list_children(directory, "imagesets")
        for main in list_children(image_sets, "main")
        for path in list_children(main, "*.txt")
    ]
    stems = {path.stem for path in list_paths}
    for xml_directory in *list_children(directory, "annotations"), directory:
        paths = list_children(xml_directory, "*.xml")
        if (paths and not identify_format(paths[0])) or (list_paths and xml_directory != directory):
            return {
                path.stem: VocSource(path.stem, xml_directory, path)
                for path in list_paths
                # cat_train.txt beside train.txt lists the images of one class, and is not a split.
                if ("_" not in path.stem or path.stem.rpartition("_")[2] not in stems) and path.stat().st_size
            } or {directory.absolute().name: VocSource(xml_directory.absolute().name, xml_directory)}
    return {}


def find_voc_file_sources(path: Path) -> dict[str, Source]:
    """Return the source for one XML file or a list in ImageSets/Main, and none for any other file."""
    if path.suffix.lower() == ".xml":
        return {path.stem: VocSource(path.stem, path.parent, path)}
    image_sets = path.resolve().parent.parent
    directories = (
        list_children(image_sets.parent, "annotations") if image_sets.name.lower() == "imagesets" else []
    )
    return {path.stem: VocSource(path.stem, directories[0], path)} if directories else {}


def list_xml_files(source: VocSource) -> dict[str, str]:
    """Map each image id to its XML file's name, relative to `source.directory`."""
    if source.path and source.path.suffix.lower() == ".xml":
        return {source.path.stem: source.path.name}
    names = list_files(source.directory, {".xml"})
    stems = [name.rpartition(".")[0] for name in names]
    validate_unique(stems, "file names", source.directory)
    files = dict(zip(stems, names, strict=True))
    if not source.path:
        return files
    folded_stems = {fold_case(name): stem for stem in files for name in (remove_image_suffix(stem), stem)}
    entries = [remove_image_suffix(normalize_separators(line)) for line in read_lines(source.path)]
    image_ids = [entry if entry in files else folded_stems.get(fold_case(entry), entry) for entry in entries]
    if missing := [image_id for image_id in image_ids if image_id not in files]:
        raise InvalidInputError(
            f"{source.path} names {format_count(len(missing), 'image')} with no XML file in "
            f"{source.directory}: {format_list(map(quote_value, missing))}; "
            "add the files, or remove those lines"
        )
    return {image_id: files[image_id] for image_id in image_ids}
