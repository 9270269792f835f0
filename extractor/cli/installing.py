from extractor.cli.hooks import install_hooks as install_hooks
