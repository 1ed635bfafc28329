# An image for a driver on Kubernetes, and for executors too. NOT BUILT: the tests make their image without Docker.
# In the checkout's root:
#   docker build -f conf/Dockerfile -t REGISTRY/spark-ray:1 .
ARG SPARK_VERSION=4.0.0
FROM apache/spark:${SPARK_VERSION}-scala2.13-java17-python3-ubuntu

# A driver outside this image needs the same Spark, and the same minor version of Python.
ARG SPARK_VERSION
ARG RAY_VERSION=2.61.*

USER root
COPY setup.py pyproject.toml README.md /tmp/source/
COPY zoo_cluster /tmp/source/zoo_cluster
# Keep pip's compiled bytecode: a pod cannot write it, and without it Ray starts 2.5 times slower.
RUN python3 -m pip install --no-cache-dir "/tmp/source[data]" "pyspark==${SPARK_VERSION}" "ray==${RAY_VERSION}" \
    && rm -rf /tmp/source

# Put your own job here.
COPY conf/bootstrap.py /app/
USER spark
