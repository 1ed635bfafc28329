"""Reaches Scala's constructs through Py4J, which knows only Java's."""

from typing import Any


def singleton(package: Any, name: str) -> Any:
    """Returns a Scala `object`."""
    return getattr(getattr(package, f"{name}$"), "MODULE$")


def any_class_tag(jvm: Any) -> Any:
    """Returns the ClassTag that a generic method takes as its hidden last argument."""
    return singleton(jvm.scala.reflect, "ClassTag").AnyRef()


def strings(collection: Any) -> list[str]:
    """Returns the items of a collection of ids, in one call to the JVM."""
    return [item for item in collection.mkString(",").split(",") if item]


def private_field(jvm: Any, class_name: str, name: str, instance: Any) -> Any:
    """Reads a field of one of Spark's classes. It calls no method of `instance`: Py4J cannot on 4.3's SparkEnv."""
    field = jvm.java.lang.Class.forName(f"org.apache.spark.{class_name}").getDeclaredField(name)
    field.setAccessible(True)
    return field.get(instance)
