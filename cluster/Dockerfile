# From the top of the checkout:  docker build -f cluster/Dockerfile -t formlets .
# For GPU workers add:           --build-arg EXTRAS=hdf5,http,s3,cuda12
FROM python:3.14-slim
ARG EXTRAS=hdf5,http,s3
COPY pyproject.toml README.md /src/
COPY pipeline /src/pipeline
COPY data /src/data
RUN pip install --no-cache-dir "/src[${EXTRAS}]" && rm -r /src && useradd --create-home --uid 1000 formlets
USER 1000
WORKDIR /home/formlets
CMD ["formlets", "--help"]
