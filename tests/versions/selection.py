"""A plugin that leaves out the long tests of a file, but not those that are asked for by name."""


def pytest_collection_modifyitems(config, items):
    def is_named(item):
        return item.nodeid in config.args or item.nodeid.partition("[")[0] in config.args

    items[:] = [item for item in items if is_named(item) or not item.get_closest_marker("long")]
