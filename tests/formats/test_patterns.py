import pytest

from iotpool.errors import DataError
from iotpool.formats.patterns import FilePattern, TopicPattern


@pytest.mark.parametrize(
    ("pattern", "path", "tags"),
    [
        ("{turbine}_*.csv", "/data/T01_2024_01_01.csv", {"turbine": "T01"}),
        ("*_{turbine}.csv", "/data/2024_WT_1.csv", {"turbine": "WT_1"}),
        ("{site}/*/{unit}.csv", "/data/north/2024/a.csv.csv", {"site": "north", "unit": "a.csv"}),
        ("./{site}/log (1).csv", "/north/log (1).csv", {"site": "north"}),
        ("{turbine}_*.csv", "/a_b/T01.csv", None),
        ("{turbine}_*.csv", "/data/_1.csv", None),
        ("{turbine}_*.csv", "/data/T01_1.csv.part", None),
        ("T{number}.csv", "/data/WT1.csv", None),
    ],
)
def test_a_file_pattern_fits_the_end_of_a_path(pattern, path, tags):
    assert FilePattern(pattern).match(path) == tags


@pytest.mark.parametrize(
    ("pattern", "subscription", "topic", "tags"),
    [
        ("farm/{site}/{turbine}/data", "farm/+/+/data", "farm/n/7/data", {"site": "n", "turbine": "7"}),
        ("farm/{site}/data", "farm/+/data", "farm//data", None),
        ("farm/{site}", "farm/+", "farm/n/7", None),
        ("+/wt-{number}/#", "+/+/#", "a/wt-7/b/c", {"number": "7"}),
        ("farm/{site}/#", "farm/+/#", "farm/n", {"site": "n"}),
        ("farm/#", "farm/#", "farmer", None),
        ("#", "#", "a/b", {}),
        ("$share/group/a*/{site}", "$share/group/a*/+", "a*/n", {"site": "n"}),
    ],
)
def test_a_topic_pattern_fits_a_whole_topic(pattern, subscription, topic, tags):
    assert TopicPattern(pattern).filter == subscription
    assert TopicPattern(pattern).match(topic) == tags


def test_the_longest_topic_that_does_not_fit_is_turned_down():
    assert TopicPattern("{a}_{b}_{c}_{d}.x").match("_" * 65_535) is None


@pytest.mark.parametrize(
    ("kind", "pattern", "problem"),
    [
        (FilePattern, "*.csv", "names no tag"),
        (FilePattern, "{a_*.csv", "brace"),
        (FilePattern, "{a}{b}.csv", "two names in a row"),
        (TopicPattern, "{a}/{a}", "twice"),
        (TopicPattern, "a/#/b", "not a valid topic filter"),
        (TopicPattern, "a+/b", "not a valid topic filter"),
        (TopicPattern, "", "names no topic"),
    ],
)
def test_a_mistaken_pattern_is_explained(kind, pattern, problem):
    with pytest.raises(DataError, match=problem):
        kind(pattern)
