from owlbench_eval.datasets.siblings import group_siblings


def test_only_variants_of_one_source_share_a_group():
    names = ["a_jpg.rf.01.jpg", "b_jpg.rf.02.jpg", "x/a_jpg.rf.03.png", "a_jpg.jpg", "x/a_jpg.jpg"]
    assert group_siblings(names).tolist() == [0, 1, 0, 2, 3]


def test_generic_source_name_forms_no_group():
    assert group_siblings([f"image_jpg.rf.{index:032x}.jpg" for index in range(60)]).tolist() == [*range(60)]
