# Compilers and libraries for machines without root:
#
#   conda env create -f environment.yml && conda activate libckpt
#
# Then run `pip install .`, `make demo` or `make test`. PyTorch comes from pip.
name: libckpt
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - pip
  - gxx>=16
  - cmake>=4.4
  - make
  - ninja
  - ccache
  - cli11>=2
  - flatbuffers
  - fmt>=9
  - asio
  - hdf5
  - libcurl
  - libdeflate
  - pugixml
  - zlib
  - nlohmann_json>=3
  - pkg-config
  - xxhash
  - zstd
  # For `make test`.
  - gtest
  - gmock
  - rapidcheck
  - minio-server
  - libfuse3
