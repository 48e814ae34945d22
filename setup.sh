#!/bin/bash
# What `make setup` runs: setup.sh VENV [PYTHON] [TORCH] [EXTRAS] [WHEELS]. See docs/slurm.md.
# It does nothing if the venv is up to date.
set -euo pipefail
cd "$(dirname "$0")"
venv=${1:-.venv} python=${2:-} torch=${3:-} extras=${4:-} wheels=${5:-}

refuse() { echo "error: $*" >&2; exit 2; }
version() { "$1" -c 'import sys; print("%d.%d" % sys.version_info[:2])'; }

[[ $torch =~ ^(|existing|cpu|xpu|auto|cu[0-9]+|rocm[0-9.]+)$ ]] ||
    refuse "TORCH=$torch must be existing, cpu, or a build such as cu126 or rocm7.1"
[[ -z $wheels || $wheels =~ ^(site|no)$ || -d $wheels ]] || refuse "WHEELS=$wheels must be a folder, site or no"
for extra in ${extras//,/ }; do
    sed -n '/^.project.optional-dependencies/,/^$/p' pyproject.toml 2>/dev/null | grep -q "^$extra = " ||
        refuse "EXTRAS names $extra, but pyproject.toml has no such extra. Or add a line to requirements.txt."
done

[[ -n $python || ! -x $venv/bin/pip ]] || python=$venv/bin/python
python=${python:-python3}
advice="Load a newer module, or name one: make setup PYTHON=python3.11"
found=$(version "$python") || refuse "$python does not run. $advice"
((${found%.*} == 3 && ${found#*.} >= 11)) || refuse "$python is Python $found, and the book needs 3.11. $advice"

if [[ ! -x $venv/bin/pip ]]; then
    if [[ $torch == existing ]] && ! "$python" -c 'import importlib.metadata as m; m.version("torch")' 2>/dev/null; then
        refuse "TORCH=existing, but $python has no torch. Load its module first, or name another PYTHON."
    fi
    echo "Making a venv in $venv"
    # Through the link, if there is one: scratch may have been purged.
    "$python" -m venv "$("$python" -c 'import os, sys; print(os.path.realpath(sys.argv[1]))' "$venv")"
elif [[ $(version "$venv/bin/python") != "$found" ]]; then
    refuse "$venv was made with another Python than $found. Delete it, or name another VENV."
fi
# So that `make test` and `source .venv/bin/activate` find a venv that lies elsewhere.
if [[ ! $venv -ef .venv && (-L .venv || ! -e .venv) ]]; then
    ln -sfn "$venv" .venv
fi

# The stamp keeps the choices, so that a later `make test` does not undo them. Extras add up.
stamp=$venv/ladder-setup log=$venv/setup.log
touch "$stamp"
torch=${torch:-$(head -n 1 "$stamp")}
wheels=${wheels:-$(sed -n 's/^wheels=//p' "$stamp")}
extras=$({ sed -n 's/^extras=//p' "$stamp" && echo "$extras"; } | tr ', ' '\n' | sed '/./!d' | sort -u | paste -sd , -)
choices=$(printf '%s\n' "$torch" "wheels=$wheels" "extras=$extras")
wanted=$(echo "$choices" && pwd -P && for file in requirements.txt constraints.txt pyproject.toml; do
    [[ ! -f $file ]] || cksum "$file"
done)
[[ $(<"$stamp") != "$wanted" ]] || exit 0
echo "$choices" >"$stamp"
: >"$log"

logged() {
    "$@" >>"$log" 2>&1 && return
    tail -n 15 "$log" >&2
    refuse "the install failed. Its whole log is $log"
}

# Let the venv see the packages of the Python that has torch: a module's, conda's or another venv's.
borrow_packages() {
    "$venv/bin/python" -I -c 'import importlib.metadata as m; m.version("torch")' 2>/dev/null && return
    logged "$venv/bin/python" -I -m pip uninstall --yes setuptools # a new venv's is too old for torch
    # Not the standard library: pip hides all that is listed here while it builds a package.
    local list='import sys; print(*filter(None, sys.path), sep="\n")'
    "$python" -c "$list" | grep -vxFf <("$python" -I -S -c "$list") \
        >"$("$venv/bin/python" -c 'import site; print(site.getsitepackages()[0])')/borrowed.pth"
    # The other Python's torchrun would not see what is installed here.
    printf '#!/bin/bash\nexec %q -m torch.distributed.run "$@"\n' "$(cd "$venv" && pwd -P)/bin/python" >"$venv/bin/torchrun"
    chmod +x "$venv/bin/torchrun"
}

install=("$venv/bin/python" -m pip install --no-cache-dir) # a cache would put 3 GB in your home
requirements=requirements.txt
case $wheels in
'' | no) wheels='' ;;
site) install+=(--no-index) ;; # pip's own settings name the site's wheels
*) install+=(--no-index --find-links "$wheels") ;;
esac
if [[ $torch == existing || -n $wheels ]]; then
    # The versions that the book is tested with may not be there, or suit that torch.
    requirements=$venv/requirements-unpinned.txt
    sed -E '/^-c /d; s/==[^; ]+//' requirements.txt >"$requirements"
fi

case $torch in
'') ;;
existing)
    borrow_packages
    "$venv/bin/python" -m pip list --format=freeze 2>>"$log" | grep -E '^torch(vision)?==' >"$venv/keep.txt" ||
        refuse "TORCH=existing, but $python has no torch. Load its module, and name it: PYTHON=python3"
    install+=(--constraint "$venv/keep.txt") # pip fails rather than replace these
    echo "Keeping $(paste -sd ' ' "$venv/keep.txt")"
    ;;
*) # uv knows where PyTorch keeps each build
    build=$(echo "$torch" && grep '^torch' "$requirements")
    if [[ ! -f $venv/torch-build || $(<"$venv/torch-build") != "$build" ]]; then
        echo "Installing torch's $torch build"
        logged "${install[@]}" uv
        grep '^torch' "$requirements" | logged "$venv/bin/python" -m uv pip install --no-cache \
            --torch-backend "$torch" --reinstall --python "$venv/bin/python" -r -
        echo "$build" >"$venv/torch-build"
    fi
    ;;
esac

echo "Installing the requirements${extras:+, and $extras}. This can take minutes; the log is $log"
[[ -z $extras ]] || install+=(--editable ".[$extras]")
logged "${install[@]}" --requirement "$requirements"
echo "$wanted" >"$stamp"
echo "Installed in $SECONDS s. To use it: source $venv/bin/activate"
