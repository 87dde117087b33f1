"""An ordered set shrinks during its own loop, which skips an item. It takes no second thread."""

from racecheck import watch


@watch
class OrderedSet:
    def __init__(self, names):
        self.names = list(names)

    def delete(self, name):
        self.names.remove(name)


def test_faulty():
    plugins = OrderedSet(["NodeName", "NodePorts", "ImageLocality"])
    for name in plugins.names:
        if name == "NodeName":
            plugins.delete(name)
    assert plugins.names == ["NodePorts", "ImageLocality"]


def test_repaired():
    plugins = OrderedSet(["NodeName", "NodePorts", "ImageLocality"])
    for name in plugins.names.copy():
        if name == "NodeName":
            plugins.delete(name)
    assert plugins.names == ["NodePorts", "ImageLocality"]
