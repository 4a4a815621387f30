# SPDX-License-Identifier: GPL-2.0
"""Sphinx's settings for the manual."""

project = "roxe"
highlight_language = "none"
