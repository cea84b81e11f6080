from gateway.app.huge_pages import list_huge_page_addresses

MAPS = """\
00100000-00700000 rw-p 00000000 00:00 0          [heap]
00800000-00a00000 rw-p 00000000 00:00 0
00a00000-00bff000 rw-p 00000000 00:00 0
01000000-01400000 rw-p 00000000 fe:00 17         /data/a file
02000000-02400000 ---p 00000000 00:00 0
03000000-03400000 rw-s 00000000 00:00 0
04000000-04400000 rw-p 00000000 00:00 0          [stack]
"""


def test_only_whole_huge_pages_of_private_anonymous_memory_are_listed():
    assert list_huge_page_addresses(MAPS) == [0x200000, 0x400000, 0x800000]
