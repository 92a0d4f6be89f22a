from opt_fuse.support.caches import BoundedCache


def test_the_least_recently_used_values_go_until_the_weight_fits():
    cache = BoundedCache(4, len)
    for key, value in enumerate(["a", "b", "c", "d"]):
        cache.put(key, value)
    assert cache.get(0) == "a"
    cache.put(4, "ee")
    assert (sorted(cache.values()), cache.get(1)) == (["a", "d", "ee"], None)
    cache.put(3, "dddd")
    assert cache.values() == ["dddd"]
