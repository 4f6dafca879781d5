import pytest

from ntx.sizes import GIB, MIB
from ntx_setup import cmdline
from tests.setup.properties import PASSTHROUGH, SMALL_PAGES


@pytest.mark.parametrize(
    ("line", "wanted", "expected"),
    [
        ("", PASSTHROUGH, "intel_iommu=on iommu=pt"),
        ("a  intel_iommu=off\tb", PASSTHROUGH, "a\tb intel_iommu=on iommu=pt"),
        ("intel_iommu=on,sm_on iommu=pt", PASSTHROUGH, "intel_iommu=on,sm_on iommu=pt"),
        ("intel_iommu=on,igfx_off", ["intel_iommu=off"], "intel_iommu=igfx_off intel_iommu=off"),
        ('x="a intel_iommu=on"', ["intel_iommu=off"], 'x="a intel_iommu=on" intel_iommu=off'),
        ("ro -- single", ["iommu=pt"], "ro iommu=pt -- single"),
        ("hugepagesz=1G hugepages=4", SMALL_PAGES, "hugepagesz=1G hugepages=4 hugepagesz=2M hugepages=64"),
        (
            "hugepages=4 hugepagesz=1G hugepages=4",
            SMALL_PAGES,
            f"hugepagesz=1G hugepages=4 {' '.join(SMALL_PAGES)}",
        ),
        (
            "hugepages=4 default_hugepagesz=1G",
            SMALL_PAGES,
            f"hugepages=4 default_hugepagesz=1G {' '.join(SMALL_PAGES)}",
        ),
        ("hugepagesz=2048K ro hugepages=9", SMALL_PAGES, "ro hugepagesz=2M hugepages=64"),
        ("hugepages=64", SMALL_PAGES, "hugepages=64"),
    ],
)
def test_edit(line, wanted, expected):
    assert cmdline.edit_line(line, wanted) == expected


@pytest.mark.parametrize(
    ("before", "changed", "undone"),
    [
        ("a iommu=soft b", "new a b {}", "new a iommu=soft b"),
        ("hugepages=512", "default_hugepagesz=1G {}", "default_hugepagesz=1G hugepagesz=2M hugepages=512"),
        (
            "hugepagesz=1G",
            "hugepagesz=1G {} hugepages=512",
            f"hugepagesz=1G {' '.join(SMALL_PAGES)} hugepages=512",
        ),
        ("hugepages=512", "hugepages=9 {}", "hugepages=9"),
    ],
)
def test_undo_keeps_the_meaning_of_words_added_since(before, changed, undone):
    wanted = PASSTHROUGH + SMALL_PAGES
    assert cmdline.undo_edit(changed.format(" ".join(wanted)), before, wanted) == undone


def test_undo_puts_a_pool_back_in_its_order():
    before = "hugepages=4 hugepagesz=1G hugepages=2"
    assert (
        cmdline.undo_edit(cmdline.edit_line(before, SMALL_PAGES) + " new", before, SMALL_PAGES)
        == f"{before} new"
    )


@pytest.mark.parametrize(
    ("line", "pages"),
    [
        # The first five are the examples in the kernel's admin-guide/mm/hugetlbpage.rst.
        ("hugepagesz=2M hugepages=512", {2 * MIB: 512}),
        ("hugepages=256 hugepagesz=2M hugepages=512", {2 * MIB: 256}),
        ("hugepagesz=2M hugepages=0:1,1:2", {2 * MIB: 3}),
        ("default_hugepagesz=2M hugepages=256", {2 * MIB: 256}),
        ("hugepages=256 default_hugepagesz=2M", {2 * MIB: 256}),
        ("hugepages=4 default_hugepagesz=1GB hugepagesz=2MiB hugepages=9", {GIB: 4, 2 * MIB: 9}),
        ("default_hugepagesz=1G hugepagesz=1G hugepages=4 hugepages=5", {GIB: 4}),
        ("hugepages=4 hugepagesz=1G", {2 * MIB: 4}),
        ("hugepagesz=4M hugepages=4 -- hugepages=5", {}),
    ],
)
def test_the_pools_that_a_line_reserves(line, pages):
    assert cmdline.reserved_pages(cmdline.split(line)) == pages
    assert not cmdline.obstacle(line, SMALL_PAGES)


def test_a_count_that_an_edit_would_hand_to_another_size_is_an_obstacle():
    line = "hugepagesz=1G hugepagesz=2M default_hugepagesz=1G hugepages=512"
    assert "does not clearly belong" in cmdline.obstacle(line, SMALL_PAGES)
    assert not cmdline.obstacle(line, PASSTHROUGH)
